// One event as a line, in the feed, a timeline or an incident.

import { el } from "./dom.js";
import { eventData } from "./format.js";

const BAD = /failed$|failure$|error$|timed_out$|lost$|unavailable$|^out_of_memory|violation$/;
const WARN =
  /rejected$|degraded|raised$|crossed$|draining$|exhausted$|^cache_trim$|dropped|lagging$|^gap$/;

export const eventTone = (kind) => (BAD.test(kind) ? "bad" : WARN.test(kind) ? "warn" : "");

export function eventLine({ kind, source, data }, when, link = null) {
  const name = el("span", `kind ${eventTone(kind)}`, kind);
  name.title = `from ${source}`;
  return el(
    "li",
    "event",
    el("span", "muted when", when),
    name,
    link,
    el("span", "muted data", eventData(data)),
  );
}
