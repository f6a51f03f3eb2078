// Makes each table sortable and searchable. Without it the page is complete, but static.
"use strict";
const MIN_SEARCHABLE_ROWS = 6;
const collator = new Intl.Collator(undefined, { numeric: true });

// A missing value is shown as a dash, which parses as NaN.
function parseNumber(cell) {
  return parseFloat(cell.textContent.replaceAll(",", "").replace("inf", "Infinity"));
}

function sortRows(header, rows) {
  const table = header.closest("table");
  const sign = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  const compare = (a, b) =>
    header.classList.contains("n")
      ? isNaN(parseNumber(a)) - isNaN(parseNumber(b)) ||
        sign * (parseNumber(a) - parseNumber(b)) || 0
      : sign * collator.compare(a.textContent, b.textContent);
  const column = header.cellIndex;
  const sorted = [...rows].sort((a, b) => compare(a.cells[column], b.cells[column]));
  table.tBodies[0].replaceChildren(...sorted);
  table.parentElement.scrollTop = 0;
  table.querySelector("[aria-sort]")?.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
}

function addSorting(table, rows) {
  for (const header of table.tHead.rows[0].cells) {
    const button = document.createElement("button");
    button.append(...header.childNodes);
    header.append(button);
    header.addEventListener("click", () => sortRows(header, rows));
  }
}

function addSearch(table, rows) {
  const input = document.createElement("input");
  const count = document.createElement("output");
  const texts = rows.map((row) => [...row.cells].map((cell) => cell.textContent).join("\t"));
  const total = `${rows.length.toLocaleString("en")} rows`;
  input.type = "search";
  // After Back, the browser would restore the query without firing an input event.
  input.autocomplete = "off";
  input.placeholder = input.ariaLabel = "Search this table";
  input.addEventListener("input", () => {
    const query = input.value.trim().toLowerCase();
    rows.forEach((row, i) => (row.hidden = !texts[i].toLowerCase().includes(query)));
    const matchCount = rows.filter((row) => !row.hidden).length;
    count.value = query ? `${matchCount.toLocaleString("en")} of ${total}` : total;
    table.parentElement.scrollTop = 0;
  });
  count.value = total;
  table.parentElement.before(input, count);
}

for (const table of document.querySelectorAll("table")) {
  const rows = [...table.tBodies[0].rows];
  if (rows.length > 1) addSorting(table, rows);
  if (rows.length >= MIN_SEARCHABLE_ROWS) addSearch(table, rows);
}
