// An attribution graph's groups, which the reader can edit. It goes on from explorer.js.
{
  // A sandboxed frame has no storage, and even asking for it throws.
  const stored = (use) => { try { return use(localStorage); } catch { return null; } };
  const groups = JSON.parse(stored((store) => store.getItem(view.key))) ?? Object.entries(view.groups);

  function changed() {
    stored((store) => store.setItem(view.key, JSON.stringify(groups)));
    render();
  }

  function row(group, place) {
    const [name, members] = group;
    const { chosen } = state;
    const rename = (event) => { group[0] = event.target.value; changed(); };
    const toggle = () => { group[1] = members.includes(chosen) ? members.filter((x) => x !== chosen) : [...members, chosen]; changed(); };
    const show = () => { Object.assign(state, { group: state.group === group ? null : group, chosen: null }); render(); byId("explorer").scrollIntoView(); };
    return make("p", { class: "group" },
      make("input", { value: name, "aria-label": "The group's name", change: rename }),
      make("button", { click: show }, state.group === group ? "Show all" : "Show"),
      chosen in view.activations ? make("button", { click: toggle }, `${members.includes(chosen) ? "Remove" : "Add"} ${chosen}`) : "",
      make("button", { click: () => { groups.splice(place, 1); state.group = null; changed(); } }, "Delete"),
      ...members.flatMap((member) => [" ", make("a", { click: () => choose(member) }, member)]));
  }

  afterRender.push(() => byId("groups").replaceChildren(...groups.map(row)));
  byId("new-group").onclick = () => { groups.push([`group ${groups.length + 1}`, state.chosen in view.activations ? [state.chosen] : []]); changed(); };
  byId("save-groups").onclick = () => {
    const merged = [...Map.groupBy(groups, ([name]) => name)].map(([name, same]) => [name, [...new Set(same.flatMap(([, members]) => members))]]);
    saveFile("groups.json", JSON.stringify(Object.fromEntries(merged), null, 1), "application/json");
  };
  render();
}
