// Draws the layout that report/layout.py made. All text from the data is set as text, never as markup.
const byId = (id) => document.getElementById(id);
const view = JSON.parse(byId("view").textContent);
const { edges, attention } = view;
const COLOURS = { helps: [31, 111, 178], hurts: [209, 73, 91], plain: [107, 114, 128] };
const state = { size: view.start, chosen: null, group: null, typed: "", query: "", words: [], sort: null, descending: true, hidden: new Set() };
const afterRender = [];

function make(tag, attributes = {}, ...children) {
  const inSvg = tag.startsWith("svg:");
  const element = inSvg ? document.createElementNS("http://www.w3.org/2000/svg", tag.slice(4)) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else element.setAttribute(name, value);
  }
  element.append(...children);
  return element;
}

const colour = (effect) => (effect === undefined ? COLOURS.plain : effect >= 0 ? COLOURS.helps : COLOURS.hurts);
const tint = (rgb, share) => `rgb(${rgb.map((part) => Math.round(255 - share * (255 - part)))})`;
const signed = (value) => (value >= 0 ? "+" : "−") + Math.abs(value).toPrecision(Math.abs(value) < 0.1 ? 2 : 3);
const inSize = (sizes) => (sizes >> state.size) & 1;
const effectOf = (link) => edges.effect?.[link.edge];
const shownLinks = () => view.links.filter((link) => inSize(edges.sizes[link.edge]) && !state.hidden.has(link.port));
const labelOf = (name) => view.cards[name]?.label ?? "";
const plain = (name) => name.split("@")[0];
const rolesOf = (name) => Object.keys(view.about[plain(name)]?.roles ?? {});
// However a head or an MLP is typed: 9.9, L9H9, (9, 9), head 9-9, layer 9 head 9, MLP 3.
const spelt = (text) => text.toLowerCase()
  .replace(/(?<![\w.@])\(?(?:heads?\s*|l(?:ayer)?\s*|a)?(\d+)(?:[\s.,_-]*h(?:ead)?\s*|\s*[.,_-]\s*)(\d+)\)?/g, "a$1.h$2")
  .replace(/\b(?:mlp[\s._-]*|m\s+)(\d+)/g, "m$1")
  .replace(/\s*(?:->|→|=>|\bto\b)\s*/g, "->");
// A number matches whole, so that a9.h1 does not find a9.h10.
const matches = (text) => state.query !== "" && text.toLowerCase().split(state.query).slice(1).some((rest) => !(/\d$/.test(state.query) && /^\d/.test(rest)));
const isRole = (name) => state.words.length > 0 && rolesOf(name).some((role) => state.words.every((word) => role.includes(word)));
const isNamed = (name) => [name, labelOf(name)].some(matches) || isRole(name) || (state.typed !== "" && labelOf(name).toLowerCase().includes(state.typed));
const isFound = (node) => state.group?.[1].includes(node.name) || isNamed(node.name) || matches(node.label);

function search(text) {
  const typed = text.trim().toLowerCase();
  // The stems of a role's words, so that "name movers" and "duplicate-token heads" find theirs.
  const words = typed.split(/[\s-]+/).filter((word) => word && !/^(heads?|name)$/.test(word)).map((word) => word.replace(/(ers?|ors?|ing|ion|s)$/, "") || word);
  Object.assign(state, { typed, query: spelt(typed), words: words.every((word) => word.length > 2) ? words : [], chosen: null });
  render();
}

function choose(name) {
  state.chosen = state.chosen === name ? null : name;
  render();
}

// What each visible node does in all: its own effect if it has one, or else the sum over the edges that leave it.
function nodeEffects(links) {
  const sums = new Map([["logits", 0]]);
  const counted = new Set();
  for (const link of links) {
    sums.set(link.target, sums.get(link.target) ?? 0);
    sums.set(link.source, (sums.get(link.source) ?? 0) + (counted.has(link.edge) ? 0 : effectOf(link) ?? 0));
    counted.add(link.edge);
  }
  for (const [name, [effect, sizes]] of Object.entries(view.nodeEffects)) if (inSize(sizes)) sums.set(name, effect);
  return sums;
}

function drawLink(link, lit, faintest) {
  const [x0, y0, ...rest] = link.points;
  const strength = view.strengths[link.edge];
  const opacity = lit === true ? 0.4 + 0.6 * strength : faintest + (0.9 - faintest) * strength;
  return make("svg:path", {
    d: `M${x0} ${y0}C${rest.join(" ")}`,
    class: `${link.port} ${lit === false ? "faint" : ""}`,
    stroke: tint(colour(effectOf(link)), 1),
    "stroke-width": (lit ? 1 : 0.5) + 6 * strength ** 1.5,
    style: `opacity:${opacity}`,
  }, make("svg:title", {}, edges.name[link.edge]));
}

function drawNode(node, effect, share, ports, faint) {
  const classes = ["node", node.kind, faint && "faint", isFound(node) && "found", node.name === state.chosen && "chosen"];
  return make("svg:g", {
    class: classes.filter(Boolean).join(" "),
    transform: `translate(${node.x} ${node.y})`,
    "data-name": node.name,
    tabindex: 0,
    click: () => choose(node.name),
    keydown: (event) => event.key === "Enter" && choose(node.name),
  },
  make("svg:title", {}, `${node.name} ${labelOf(node.name)}`),
  make("svg:rect", { x: -node.width / 2, y: -10, width: node.width, height: 20, rx: 4, fill: tint(colour(effect), share) }),
  make("svg:text", { fill: share > 0.6 ? "white" : "#1f2937" }, node.label),
  ...[..."qkv"].map((port, place) => make("svg:text", { class: "port", x: 13 * place - 9, y: 15 }, ports.has(port) ? port : "")));
}

function drawCircuit(links, effects) {
  const focus = new Set(state.chosen ? [state.chosen] : view.nodes.filter(isFound).map((node) => node.name));
  const isLit = (link) => focus.has(link.source) || focus.has(link.target) || (!state.chosen && matches(edges.name[link.edge]));
  const narrowed = state.chosen !== null || state.group !== null || state.query !== "";
  const near = new Set([...focus, ...links.filter(isLit).flatMap((link) => [link.source, link.target])]);
  // The embedding and the first MLP carry nearly everything, and would leave every other box pale.
  const most = Math.max(1e-30, ...[...effects].filter(([name]) => !["input", "m0"].includes(plain(name))).map(([, x]) => Math.abs(x)));
  const ports = Map.groupBy(links, (link) => link.target);
  byId("drawing").replaceChildren(
    ...view.rows.map((row) => make("svg:text", { class: "row", x: 8, y: row.y }, row.label)),
    ...(view.positions ?? []).flatMap(({ x, y, text, label }) => [
      make("svg:text", { class: "position", x, y }, text), make("svg:text", { class: "position row", x, y: y + 15 }, label)]),
    ...links.toSorted((a, b) => view.strengths[a.edge] - view.strengths[b.edge]).map((link) => drawLink(link, narrowed ? isLit(link) : null, view.faintest[state.size])),
    ...view.nodes.filter((node) => effects.has(node.name)).map((node) => {
      const share = node.kind === "end" ? 0 : Math.min(1, Math.abs(effects.get(node.name)) / most) ** 0.7;
      const used = new Set((ports.get(node.name) ?? []).map((link) => link.port));
      return drawNode(node, effects.get(node.name), share, used, narrowed && !near.has(node.name));
    }),
  );
}

// A few words on a node: a feature's label or tokens, or the token that a head looks at most from the last position.
function hint(name) {
  const card = view.cards[name];
  if (card && !card.label && !card.passages.length) return view.goal ? ["promotes ", ...card.promotes.slice(0, 2).flatMap((text) => [token(text), " "])] : [];
  if (card) return card.label ? [card.label] : ["on ", ...[...new Set(card.passages.map((x) => x.token))].slice(0, 3).flatMap((text) => [token(text), " "])];
  if (rolesOf(name).length) return [rolesOf(name).join(", ")];
  const row = attention?.heads[plain(name)]?.at(-1);
  if (!row) return [];
  const best = row.indexOf(Math.max(...row.slice(1)), 1);
  return row[best] >= 15 ? ["looks at ", token(attention.tokens[best]), ` ${row[best]}%`] : [];
}

const oneLine = (text) => text.replaceAll("\n", "⏎");
const token = (text) => make("code", {}, oneLine(text));
const short = (text) => [...oneLine(text)].slice(0, 12).join("");

function ranked(title, items) {
  const most = Math.max(1e-30, ...items.map((item) => Math.abs(item.effect ?? 0)));
  const rows = items.map((item) => make("tr", {},
    make("td", {}, make("a", { click: () => choose(item.name) }, item.name), item.port ? ` ${item.port}` : ""),
    make("td", {}, item.effect === undefined ? "" : signed(item.effect)),
    make("td", {}, make("span", { class: "bar", style: `width:${(40 * Math.abs(item.effect ?? 0)) / most}px;background:${tint(colour(item.effect), 1)}` })),
    make("td", {}, ...(item.hinted ? hint(item.name) : []))));
  return items.length ? [make("h3", {}, title), make("table", {}, ...rows)] : [];
}

function pattern(name) {
  const rows = attention?.heads[plain(name)];
  if (!rows) return [];
  const queries = attention.tokens.slice(-rows.length);
  const cell = (share) => make("td", { title: `${share}%`, style: `background:${tint(COLOURS.helps, Math.sqrt(share / 100))}` });
  return [
    make("h3", {}, "Attention on a test prompt"),
    make("p", { class: "note" }, "Each row is a token, and shows where it looks."),
    make("table", { class: "pattern" },
      ...rows.map((row, place) => make("tr", {}, make("th", {}, short(queries[place])), ...row.map(cell))),
      make("tr", {}, make("th"), ...attention.tokens.map((text) => make("th", { class: "key" }, short(text))))),
  ];
}

function account(name) {
  const node = view.about[plain(name)];
  if (!node) return [];
  const line = (title, ...parts) => make("tr", {}, make("th", {}, title), make("td", {}, ...parts));
  const places = (values, show) => Object.entries(values).map(([place, value]) => `${place} ${show(value)}`).join(", ");
  const tokens = (texts) => texts.flatMap((text) => [token(text), " "]);
  const behind = (figures) => figures.map((x) => `${x.figure} ${x.value.toFixed(2)} (${x.threshold < 0 ? "≤" : "≥"} ${x.threshold})`).join("; ");
  const scores = Object.entries(node.scores).filter(([, value]) => Math.abs(value) >= 0.05);
  return [make("table", { class: "account" },
    ...Object.entries(node.roles).map(([role, figures]) => line("Role", make("b", {}, role), `: ${behind(figures)}`)),
    line("Direct effect", signed(node.direct_effect)),
    line("Total effect", signed(node.total_effect), node.is_patched ? "" : ", estimated"),
    line("Matters at", places(node.where, signed)),
    ...(node.attends_from ? [line("Attends", `from ${node.attends_from} to ${places(node.attends_to, (x) => `${Math.round(100 * x)}%`) || "no one place"}`)] : []),
    ...(node.promotes ? [line("Promotes", ...tokens(node.promotes)), line("Suppresses", ...tokens(node.suppresses))] : []),
    ...(scores.length ? [line("Scores", scores.map(([score, value]) => `${score} ${value.toFixed(2)}`).join(", "))] : []))];
}

function card(name) {
  const found = view.cards[name];
  if (!found) return [];
  return [
    make("p", {}, make("b", {}, found.label ?? "")),
    make("p", {}, "Promotes ", ...found.promotes.flatMap((text) => [token(text), " "])),
    ...found.passages.map((x) => make("p", { class: "passage" }, x.before, make("mark", {}, x.token), x.after)),
    found.link?.startsWith("https://") ? make("a", { href: found.link }, "Neuronpedia") : "",
  ];
}

function drawPanel(links, effects) {
  const strongest = links.toSorted((a, b) => view.strengths[b.edge] - view.strengths[a.edge]);
  const ends = (side, other, name) => strongest.filter((link) => link[side] === name).map((link) => ({ name: link[other], port: link.port, effect: effectOf(link) }));
  const hinted = (items) => items.slice(0, 10).map((item) => ({ ...item, hinted: true }));
  const name = state.chosen;
  if (name) {
    const back = make("a", { click: () => choose(name) }, "show all");
    const effect = name in view.nodeEffects ? [make("p", {}, `Its effect on the ${view.goal ? "first logit" : "metric"} is ${signed(effects.get(name))}.`)] : [];
    if (name in (view.activations ?? {})) effect.push(make("p", {}, `Its activation is ${signed(view.activations[name])}.`));
    const lists = [ranked("Reads from", ends("target", "source", name)), ranked("Writes to", ends("source", "target", name))];
    return byId("panel").replaceChildren(make("h3", {}, `${name} `, make("small", {}, back)), ...effect, ...account(name), ...card(name), ...pattern(name), ...lists.flat());
  }
  const writers = hinted(ends("target", "source", view.goal ?? view.nodes.findLast((node) => plain(node.name) === "logits")?.name));
  const others = [...effects].filter(([node, effect]) => effect && plain(node) !== "input" && !writers.some((item) => item.name === node));
  byId("panel").replaceChildren(
    ...ranked("What writes the answer", writers),
    ...ranked("The strongest other nodes", hinted(others.sort((a, b) => Math.abs(b[1]) - Math.abs(a[1])).map(([node, effect]) => ({ name: node, effect })))),
    attention ? make("p", { class: "note" }, "Attention is from the last token of: ", [...oneLine(attention.tokens.join(""))].slice(-200).join("")) : "",
    make("p", { class: "note" }, "Click a node to see its edges" + (attention ? " and its attention." : Object.keys(view.cards).length ? " and its passages." : ".")),
  );
}

function drawTable(links) {
  const found = new Set(view.nodes.filter(isFound).map((node) => node.name));
  const wanted = (link) => (state.chosen ? [link.source, link.target].includes(state.chosen) : !state.query || matches(edges.name[link.edge]) || found.has(link.source) || found.has(link.target));
  const numbers = [...new Set(links.filter(wanted).map((link) => link.edge))];
  const values = edges[state.sort];
  if (values) {
    const order = state.sort === "name" ? (a, b) => values[a].localeCompare(values[b], "en", { numeric: true }) : (a, b) => (values[a] ?? -Infinity) - (values[b] ?? -Infinity) || 0;
    numbers.sort((a, b) => (state.descending ? order(b, a) : order(a, b)));
  }
  const sortBy = (key) => () => {
    Object.assign(state, { sort: key, descending: state.sort === key ? !state.descending : key !== "name" });
    render();
  };
  const columns = [["name", "Edge"], ...view.columns];
  const arrow = (key) => (state.sort === key ? (state.descending ? " ▾" : " ▴") : "");
  byId("table-title").textContent = `${numbers.length.toLocaleString("en")} edge${numbers.length === 1 ? "" : "s"}`;
  byId("edges").tHead.replaceChildren(make("tr", {}, ...columns.map(([key, title]) => make("th", {}, make("button", { click: sortBy(key) }, title + arrow(key))))));
  byId("edges").tBodies[0].replaceChildren(...numbers.map((edge) => make("tr", {}, ...columns.map(([key]) => make("td", {}, edges[key][edge] ?? "")))));
}

function render() {
  const links = shownLinks();
  const effects = nodeEffects(links);
  if (!effects.has(state.chosen)) state.chosen = null;
  byId("measured").textContent = view.sizes[state.size];
  drawCircuit(links, effects);
  drawPanel(links, effects);
  drawTable(links);
  for (const draw of afterRender) draw();
}

function enableZoom(svg) {
  const box = svg.viewBox.baseVal;
  const zoom = (factor, x = box.x + box.width / 2, y = box.y + box.height / 2) =>
    Object.assign(box, { x: x - (x - box.x) * factor, y: y - (y - box.y) * factor, width: box.width * factor, height: box.height * factor });
  byId("zoom-in").onclick = () => zoom(0.7);
  byId("zoom-out").onclick = () => zoom(1 / 0.7);
  byId("zoom-fit").onclick = () => Object.assign(box, { x: 0, y: 0, width: view.width, height: view.height });
  svg.addEventListener("wheel", (event) => {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    const point = new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
    zoom(event.deltaY > 0 ? 1.15 : 1 / 1.15, point.x, point.y);
  }, { passive: false });
  svg.onpointermove = (event) => {
    const scale = svg.getScreenCTM().a;
    if (event.buttons === 1) Object.assign(box, { x: box.x - event.movementX / scale, y: box.y - event.movementY / scale });
  };
}

byId("size").oninput = (event) => { state.size = Number(event.target.value); render(); };
byId("search").oninput = (event) => search(event.target.value);
for (const box of document.querySelectorAll("[data-port]")) {
  box.onchange = () => { state.hidden[box.checked ? "delete" : "add"](box.dataset.port); render(); };
}
enableZoom(byId("drawing"));
render();
