function saveFile(name, content, type) {
  const href = URL.createObjectURL(new Blob([content], { type }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

// A button under each figure and table that has a `data-file`, which saves it as it is shown.
{
  const PAINT = ["fill", "stroke", "stroke-width", "stroke-dasharray", "opacity", "font", "text-anchor", "dominant-baseline"];

  function asSvg(svg) {
    const copy = svg.cloneNode(true);
    // The drawing's looks come from the page's style sheet, which the file will not have.
    const originals = svg.id ? svg.querySelectorAll("path, rect, text, g") : [];
    const copies = copy.querySelectorAll("path, rect, text, g");
    originals.forEach((original, place) => {
      const style = getComputedStyle(original);
      for (const name of PAINT) copies[place].style.setProperty(name, style.getPropertyValue(name));
    });
    return new XMLSerializer().serializeToString(copy);
  }

  // A spreadsheet would take text that starts with one of these signs for a formula.
  function asCell(cell) {
    const text = cell.textContent.trim().replace(/ [▾▴]$/, "");
    const number = text.replace("−", "-").replaceAll(",", "");
    if (/^-?\d+(\.\d+)?(e[-+]?\d+)?$/.test(number)) return number;
    return `"${text.replace(/^[=+\-@]/, "'$&").replaceAll('"', '""')}"`;
  }
  const asCsv = (table) => `\ufeff${[...table.rows].map((row) => [...row.cells].map(asCell).join(",")).join("\r\n")}\r\n`;

  for (const element of document.querySelectorAll("[data-file]")) {
    const isTable = element.tagName === "TABLE";
    const button = Object.assign(document.createElement("button"), { className: "download", textContent: isTable ? "Download CSV" : "Download SVG" });
    button.dataset.saves = element.dataset.file;
    button.onclick = () => {
      const content = isTable ? asCsv(element) : asSvg(element.querySelector("svg") ?? element);
      saveFile(`${element.dataset.file}.${isTable ? "csv" : "svg"}`, content, isTable ? "text/csv" : "image/svg+xml");
    };
    (element.closest(".scroll") ?? element).after(button);
  }
}
