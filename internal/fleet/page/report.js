"use strict";

const collator = new Intl.Collator("en", { numeric: true });
const tables = [...document.querySelectorAll("table")];

function sortBy(table, heading) {
  const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  table.querySelector("[aria-sort]")?.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const key = (row) => {
    const cell = row.cells[heading.cellIndex];
    return cell.dataset.sort ?? cell.textContent;
  };
  const body = table.tBodies[0];
  for (const row of [...body.rows].sort((a, b) => sign * collator.compare(key(a), key(b)))) body.append(row);
}

// A row stays if it holds every word, even in a list of nodes that is folded.
function filter(text) {
  const words = text.toLowerCase().split(/\s+/);
  for (const table of tables) {
    const rows = [...table.tBodies[0].rows];
    for (const row of rows) {
      const held = [...row.cells].map((cell) => cell.textContent).join(" ").toLowerCase();
      row.hidden = !words.every((word) => held.includes(word));
    }
    table.tFoot.hidden = rows.length === 0 || rows.some((row) => !row.hidden);
  }
}

for (const table of tables) {
  const headings = [...table.tHead.rows[0].cells];
  for (const heading of headings) {
    const cells = [...table.tBodies[0].rows].map((row) => row.cells[heading.cellIndex]);
    if (table.id !== "matrix" && cells.every((cell) => cell.textContent.trim() === "")) {
      for (const cell of [heading, ...cells]) cell.hidden = true;
    }
    const button = document.createElement("button");
    button.append(...heading.childNodes);
    heading.append(button);
    heading.addEventListener("click", () => sortBy(table, heading));
  }
  const foot = Object.assign(table.createTFoot(), { className: "nothing", hidden: true });
  Object.assign(foot.insertRow().insertCell(), { colSpan: headings.length, textContent: "No row matches the filter." });
}

const input = document.getElementById("filter");
input.hidden = false;
input.addEventListener("input", () => filter(input.value));
