// A table of figures.

import { el } from "./dom.js";
import { count } from "./format.js";

// Each column is [title, className, cell]. One whose every cell is null is left out.
export function table(columns, rows, most, missing) {
  const shown = rows.slice(0, most);
  const filled = columns.filter(([, , cell]) => shown.some((row) => cell(row) != null));
  const head = el("tr", "", ...filled.map(([title, style]) => el("th", style, title)));
  const body = shown.map((row) =>
    el("tr", "", ...filled.map(([, style, cell]) => el("td", style, cell(row) ?? missing))),
  );
  const rest =
    rows.length > most ? el("caption", "muted", `and ${count(rows.length - most)} more`) : null;
  return el("table", "", rest, el("thead", "", head), el("tbody", "", ...body));
}
