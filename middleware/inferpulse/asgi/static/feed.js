// The newest events.

import { button, byId, el, setChildren, setMessage } from "./dom.js";
import { eventLine, eventTone } from "./event_line.js";
import { shortId, timeOfDay } from "./format.js";
import { UpdatePause } from "./update_pause.js";

const KEPT = 1000;
const SHOWN = 100;
// These come every second on a busy node.
const ROUTINE = /_capacity_changed$|^events_(coalesced|sampled)$|^cache_eviction$/;

function isNotable({ kind, request_id }) {
  return request_id ? eventTone(kind) !== "" || kind === "request_cancelled" : !ROUTINE.test(kind);
}

export class Feed {
  // Kept apart, so that routine events cannot push out the notable ones.
  #kept = { all: [], notable: [] };
  #lines = new WeakMap();
  #updatePause = new UpdatePause(byId("feed"));
  #paused = false;
  #changed = false;

  constructor(onOpen) {
    this.onOpen = onOpen;
    for (const id of ["feed-filter", "feed-scope"])
      byId(id).addEventListener("input", () => this.#drawLines());
    byId("feed-pause").addEventListener("click", ({ currentTarget }) => {
      this.#paused = !this.#paused;
      currentTarget.ariaPressed = String(this.#paused);
    });
  }

  add(event) {
    for (const events of isNotable(event) ? Object.values(this.#kept) : [this.#kept.all]) {
      if (events.push(event) > KEPT) events.shift();
    }
    this.#changed = true;
  }

  addGap({ reason, lost }, time) {
    this.add({ kind: "gap", source: "stream", time, data: { reason, lost } });
  }

  draw() {
    if (this.#changed && !this.#paused && !this.#updatePause.active) this.#drawLines();
  }

  #drawLines() {
    this.#changed = false;
    const text = byId("feed-filter").value.trim().toLowerCase();
    const events = this.#kept[byId("feed-scope").value]
      .filter(({ kind, request_id }) => kind.includes(text) || request_id?.includes(text))
      .slice(-SHOWN)
      .reverse();
    setChildren(
      byId("feed"),
      events.map((event) => this.#line(event)),
    );
    setMessage(byId("no-events"), events.length ? null : "No event matches.");
  }

  #line(event) {
    if (!this.#lines.has(event)) {
      const id = event.request_id;
      const link = id ? button("link mono", () => this.onOpen(id), shortId(id)) : el("span");
      this.#lines.set(event, eventLine(event, timeOfDay(event.time), link));
    }
    return this.#lines.get(event);
  }
}
