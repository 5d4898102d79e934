// What a prefix cache of another size would have hit, as a view for a plot.

import { UNKNOWN, count, joined, percent } from "./format.js";

const TITLE = "Estimated hit ratio by size";
// A size is enough if it hits no more than this below the largest.
const NEARLY_ALL = 0.01;

const multiple = (tokens, capacity) => `${+(tokens / capacity).toPrecision(3)}×`;

// Each doubling of the size is an equal step along the plot.
export function curveView({ curve, capacity_tokens: capacity }) {
  const view = { title: TITLE, value: UNKNOWN, note: "", blank: "Not known for this cache" };
  if (!curve) return { ...view, series: [], now: 1, span: 1, ends: ["", ""] };
  const points = curve.map(({ tokens, hit_ratio: value }) => ({
    time: Math.log2(Math.max(tokens, 1)),
    value,
    name: joined(multiple(tokens, capacity), `${count(tokens)} tokens`),
  }));
  const [first, last] = [points[0], points.at(-1)];
  const present = curve.find(({ tokens }) => tokens === capacity)?.hit_ratio;
  return {
    ...view,
    value: present == null ? UNKNOWN : `${percent(present)} now`,
    note: verdict(curve, capacity),
    series: [{ style: "line", points }],
    now: last.time,
    // A little more, so that rounding cannot leave out the first point.
    span: last.time - first.time + 1e-9,
    breakAfter: Infinity,
    ends: [first.name, last.name],
    marks: [{ time: Math.log2(capacity), label: `now: ${count(capacity)} tokens` }],
  };
}

function verdict(curve, capacity) {
  const known = curve.filter(({ hit_ratio: ratio }) => ratio != null);
  const largest = known.at(-1);
  if (!largest) return "";
  const size = ({ tokens }) => multiple(tokens, capacity);
  if (largest !== curve.at(-1)) return `Not known beyond ${size(largest)} the cache.`;
  const enough = known.find(({ hit_ratio: ratio }) => ratio >= largest.hit_ratio - NEARLY_ALL);
  if (enough.tokens <= capacity) return "A larger cache would not have helped.";
  if (enough === largest) return `Hits were still rising at ${size(largest)} the cache.`;
  return `${size(enough)} the cache would be enough, and hit ${percent(enough.hit_ratio)}.`;
}
