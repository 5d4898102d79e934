// The five counts that a prompt's tokens are sorted into by the prefix cache.

import { el, percentWidth } from "./dom.js";
import { count, duration, words } from "./format.js";
import { tenantLink } from "./links.js";

export const COUNTS = ["reused", "new", "evicted", "changed", "other"];
const PARTS = new Map([
  ["system", "the system prompt"],
  ["tools", "the tools"],
]);
const REASONS = new Map([
  ["partial_block", "only whole blocks are reused"],
  ["reset", "the cache was reset"],
  ["being_computed", "still being computed"],
  ["bypassed", "reuse was not allowed"],
  ["template", "rendered differently"],
  ["hybrid_cache", "a hybrid cache lacked some state"],
  ["offload", "no tier had them"],
  ["other_rank", "another rank may hold them"],
  ["forgotten", "not known if seen before"],
  ["unknown", "an unknown reason"],
]);

export const partLabel = (part) => PARTS.get(part) ?? part;
export const reasonLabel = (reason) => REASONS.get(reason) ?? (reason && words(reason));
export const promptTokens = (counts) => COUNTS.reduce((sum, name) => sum + counts[name], 0);
export const countSwatch = (name) => el("i", `swatch ${name}`);

export function countsBar(counts) {
  const parts = COUNTS.filter((name) => counts[name]).map((name) => {
    const part = el("i", name);
    part.style.width = percentWidth(counts[name] / promptTokens(counts));
    part.title = `${count(counts[name])} ${name}`;
    return part;
  });
  return el("span", "counts", ...parts);
}

// For a request's details.
export function promptCache({ cache }) {
  if (!cache) return null;
  const { evicted_by: evictedBy, evicted_ago_s: ago, seconds } = cache;
  const details = {
    evicted: [
      ...(ago == null ? [] : [` ${duration(ago)} earlier`]),
      ...(evictedBy ? [" by tenant ", tenantLink(evictedBy)] : []),
    ],
    changed: cache.changed_at && [` at ${partLabel(cache.changed_at)}`],
    other: cache.other_reason && [`: ${reasonLabel(cache.other_reason)}`],
  };
  const lines = COUNTS.filter((name) => cache[name] || name === "reused").map((name) => {
    const took = seconds?.[name] ? ` · took ${duration(seconds[name])}` : null;
    const text = `${count(cache[name])} ${name}`;
    return el("li", "", countSwatch(name), text, ...(details[name] ?? []), took);
  });
  const title = el("h3", "", "Prompt tokens in the prefix cache");
  return el("div", "prompt-cache", title, countsBar(cache), el("ul", "", ...lines));
}
