// A request's phases as coloured bars on a time scale.

import { el, percentWidth } from "./dom.js";
import { words } from "./format.js";

const LEGEND = {
  admission: "admission",
  tokenize: "tokenize",
  queue: "queue",
  prefill: "prefill",
  cached: "cached share of the prompt",
  decode: "decode",
  preempted: "preempted",
  wait: "queue or prefill",
};
const TONES = { completed: "good", failed: "bad", timed_out: "bad", rejected: "warn" };

export const phaseLabel = (name) => LEGEND[name] ?? words(name);
export const outcomeTone = (outcome) => TONES[outcome] ?? "muted";

export function swatch(name) {
  const node = el("i", "swatch");
  node.dataset.phase = name;
  return node;
}

export const legend = () => Object.entries(LEGEND).map(([name, label]) => el("span", "", swatch(name), label));

// The track covers `span` seconds from `origin`. The request runs from `start` to `end`.
export function drawBars(track, { phases, start, end, cachedShare }, origin, span) {
  const bars = [{ name: "whole", start, end }, ...phases];
  const prefill = phases.find(({ name }) => name === "prefill");
  if (prefill && cachedShare) {
    const length = ((prefill.end ?? end) - prefill.start) * Math.min(cachedShare, 1);
    bars.push({ name: "cached", start: prefill.start, end: prefill.start + length });
  }
  while (track.children.length > bars.length) track.lastChild.remove();
  bars.forEach((bar, position) => {
    const node = track.children[position] ?? track.appendChild(el("i"));
    if (node.dataset.phase !== bar.name) node.dataset.phase = bar.name;
    node.style.left = percentWidth(Math.min((bar.start - origin) / span, 1));
    node.style.width = percentWidth(Math.max((bar.end ?? end) - bar.start, 0) / span);
  });
}
