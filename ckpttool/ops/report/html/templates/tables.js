"use strict";
// Only one page of rows is in the document at a time. Names enter it through textContent alone.

const FEW_ROWS = 8;
const collator = new Intl.Collator("en", { numeric: true });
const textOf = (cell) => (Array.isArray(cell) ? cell[0] : cell);

function hasInOrder(text, pieces) {
  let from = 0;
  return pieces.every((piece) => {
    const at = text.indexOf(piece, from);
    from = at + piece.length;
    return at >= 0;
  });
}

// Empty cells go last in both directions.
function byColumn(column, numeric, sign) {
  return (first, second) => {
    const [a, b] = [first.cells[column], second.cells[column]];
    if (a === "" || b === "") return (a === "") - (b === "");
    if (!numeric) return sign * collator.compare(a, b);
    const [x, y] = [Number(a[1]), Number(b[1])];
    return sign * ((x > y) - (x < y));
  };
}

function enliven(root) {
  const find = (selector) => root.querySelector(selector);
  const data = JSON.parse(find("script").textContent);
  const rows = data.rows.map(([cells, status, tone, group]) => {
    const words = cells.filter((cell) => !Array.isArray(cell)).join("\n");
    return { cells, status, tone, group, words: words.toLowerCase() };
  });
  const headers = [...root.querySelectorAll("th")];
  let [sorted, shown, start, group] = [rows, rows, 0, null];

  function draw() {
    const body = document.createElement("tbody");
    for (const row of shown.slice(start, start + data.pageSize)) {
      const line = body.insertRow();
      line.className = row.tone;
      row.cells.forEach((cell, column) => {
        const place = line.insertCell();
        place.className = data.numeric[column] ? "number" : "";
        place.appendChild(document.createElement("div")).textContent = textOf(cell);
      });
    }
    const count = (number) => number.toLocaleString("en");
    const end = start + body.rows.length;
    find("tbody").replaceWith(body);
    find("output").textContent = end ? `${count(start + 1)}-${count(end)} of ${count(shown.length)}` : "nothing matches";
    find(".previous").disabled = start === 0;
    find(".next").disabled = end === shown.length;
    find(".previous").hidden = find(".next").hidden = rows.length <= data.pageSize;
    find(".ungroup").hidden = group === null;
    find(".controls").hidden = rows.length <= FEW_ROWS && group === null;
  }

  function filter() {
    const terms = find("input").value.toLowerCase().split(/\s+/).map((term) => term.split("*"));
    const status = find("select").value;
    shown = sorted.filter(
      (row) =>
        (group === null || row.group === group) &&
        (!status || row.status === status) &&
        terms.every((pieces) => hasInOrder(row.words, pieces)),
    );
    start = 0;
    draw();
  }

  function showGroup(chosen) {
    group = chosen;
    find("input").value = find("select").value = "";
    filter();
  }

  function turn(pages) {
    start += pages * data.pageSize;
    draw();
  }

  headers.forEach((header, column) =>
    header.addEventListener("click", () => {
      const was = header.getAttribute("aria-sort");
      const descending = was ? was === "ascending" : data.numeric[column];
      headers.forEach((each) => each.removeAttribute("aria-sort"));
      header.setAttribute("aria-sort", descending ? "descending" : "ascending");
      sorted = [...rows].sort(byColumn(column, data.numeric[column], descending ? -1 : 1));
      filter();
    }),
  );
  find("input").addEventListener("input", filter);
  find("select").addEventListener("change", filter);
  find(".previous").addEventListener("click", () => turn(-1));
  find(".next").addEventListener("click", () => turn(1));
  find(".ungroup").addEventListener("click", () => showGroup(null));
  if (rows.some((row) => row.group !== null)) {
    root.closest("article").addEventListener("click", ({ target }) => {
      if (!target.dataset.group) return;
      showGroup(Number(target.dataset.group));
      root.scrollIntoView();
    });
  }
  find(".static")?.remove();
  filter();
}

document.querySelectorAll(".table").forEach(enliven);
