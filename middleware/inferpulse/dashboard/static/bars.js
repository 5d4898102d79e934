// A request's phases as coloured bars on a time scale.

import { el, percentWidth } from "./dom.js";
import { words } from "./format.js";

const LEGEND = {
  admission: "admission",
  tokenize: "tokenize",
  queue: "queue",
  prefill: "prefill",
  decode: "decode",
  preempted: "preempted",
  wait: "queue or prefill",
};
const TONES = {
  completed: "good",
  failed: "bad",
  timed_out: "bad",
  rejected: "warn",
  unfinished: "bad",
};

export const phaseLabel = (name) => LEGEND[name] ?? words(name);
export const outcomeTone = (outcome) => TONES[outcome] ?? "muted";

export function swatch(name) {
  const node = el("i", "swatch");
  node.dataset.phase = name;
  return node;
}

export const legend = () =>
  Object.entries(LEGEND).map(([name, label]) => el("span", "", swatch(name), label));

// The track covers `span` seconds from `origin`. The request runs from `start` to `end`.
export function drawBars(track, { phases, start, end }, origin, span) {
  const bars = [{ name: "whole", start, end }, ...phases];
  while (track.children.length > bars.length) track.lastChild.remove();
  bars.forEach((bar, position) => {
    const node = track.children[position] ?? track.appendChild(el("i"));
    if (node.dataset.phase !== bar.name) node.dataset.phase = bar.name;
    place(node, bar.start - origin, (bar.end ?? end) - bar.start, span);
  });
}

export function place(node, start, length, span) {
  node.style.left = `min(${percentWidth(start / span)}, 100% - 2px)`;
  node.style.width = percentWidth(Math.max(length, 0) / span);
  return node;
}
