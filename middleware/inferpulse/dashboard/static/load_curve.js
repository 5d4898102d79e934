// Attainment against load, from the node's replay of its recent traffic, as a view for a plot.

import { UNKNOWN, percent } from "./format.js";

// Along the plot, 1 is the most traffic that stays on target.
export function loadView({ forecast, capacity: { load } }) {
  const value = load == null ? UNKNOWN : `${percent(load)} load`;
  const view = { title: "Attainment by load", value };
  if (forecast.load == null) {
    const note = forecast.withheld ?? "";
    return { ...view, note, blank: "Not known", series: [], now: 1, span: 1, ends: ["", ""] };
  }
  const points = forecast.curve.map(([scale, attainment]) => ({
    time: scale * forecast.load,
    value: attainment,
    name: `at ${percent(scale * forecast.load)} load`,
  }));
  const end = Math.max(points.at(-1).time, load ?? 0) * 1.2;
  return {
    ...view,
    note: forecast.advice ?? "An estimate. Up to 100% load, 99% of requests stay on target.",
    series: [{ style: "line", points }],
    now: end,
    span: end,
    breakAfter: Infinity,
    ends: ["idle", `${percent(end)} load`],
    marks: load == null ? [] : [{ time: load, label: "now" }],
  };
}
