// The newest events.

import { ApiError, query } from "./api.js";
import { byId, el, setChildren, setMessage } from "./dom.js";
import { eventLine, eventTone } from "./event_line.js";
import { timeRange } from "./filters.js";
import { count, joined, shortTime } from "./format.js";
import { copyButton, leadingTo, toRequest } from "./links.js";
import { getTimeline } from "./lookup.js";
import { UpdatePause } from "./update_pause.js";

const KEPT = 1000;
const SHOWN = 100;
const TYPING_MS = 200;
// Of the requests that have the id in the filter, the node is asked for the events of this many.
const LOOKED_UP = 5;
// These come every second on a busy node.
const ROUTINE = /_capacity_changed$|^events_(coalesced|sampled)$|^cache_eviction$/;

function isNotable({ kind, request_id }) {
  return request_id ? eventTone(kind) !== "" || kind === "request_cancelled" : !ROUTINE.test(kind);
}

export class Feed {
  // Kept apart, so that routine events cannot push out the notable ones.
  #kept = { all: [], notable: [] };
  // The node's own events from history, and the events of the requests that the filter names.
  #past = [];
  #lookedUp = [];
  #lines = new Map();
  #updatePause = new UpdatePause(byId("feed"));
  #paused = false;
  #changed = false;

  // `now` gives the node's time.
  constructor(requests, now) {
    Object.assign(this, { requests, now });
    let typing;
    byId("feed-filter").addEventListener("input", () => {
      clearTimeout(typing);
      typing = setTimeout(() => this.#lookUp(), TYPING_MS);
      this.#lookedUp = [];
      this.drawLines();
    });
    byId("feed-scope").addEventListener("input", () => this.drawLines());
    byId("feed-pause").addEventListener("click", ({ currentTarget }) => {
      this.#paused = !this.#paused;
      currentTarget.setAttribute("aria-pressed", this.#paused);
      this.#updatePause.release();
      this.draw();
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

  setPast(events) {
    this.#past = events;
    this.#changed = true;
  }

  draw() {
    const isPaused = this.#paused || (this.#updatePause.active && this.#lines.size > 0);
    if (this.#changed && !isPaused) this.drawLines();
    const waiting = isPaused ? this.#matching().filter((e) => !this.#lines.has(keyOf(e))) : [];
    const more =
      waiting.length && `${count(waiting.length)}${waiting.length < SHOWN ? "" : "+"} new`;
    const why = this.#paused ? "Paused" : "Paused while you pick a line";
    setMessage(byId("feed-paused"), isPaused ? joined(why, more) : null);
  }

  drawLines() {
    this.#changed = false;
    const lines = this.#matching().map((event) => [keyOf(event), event]);
    this.#lines = new Map(lines.map(([key, event]) => [key, this.#lines.get(key) ?? line(event)]));
    setChildren(byId("feed"), [...this.#lines.values()]);
    setMessage(byId("no-events"), lines.length ? null : "No event matches.");
  }

  // Newest first. An id finds a request's events whether or not they are notable, at any time.
  #matching() {
    const text = byId("feed-filter").value.trim();
    const { since, until } = timeRange(this.now());
    const ofKind = [...this.#past, ...this.#kept[byId("feed-scope").value]].filter(
      ({ kind, time }) =>
        kind.includes(text.toLowerCase()) && time >= (since ?? 0) && time < (until ?? Infinity),
    );
    const ids = new Set(this.#lookedUp.map((event) => event.request_id));
    const hasId = ({ request_id: id }) =>
      ids.has(id) || id?.startsWith(text) || this.requests.find(id)?.hasIdStarting(text);
    const kept = text ? [...this.#kept.notable, ...this.#kept.all].filter(hasId) : [];
    const distinct = new Map([...ofKind, ...this.#lookedUp, ...kept].map((e) => [keyOf(e), e]));
    const sorted = [...distinct.values()].sort((a, b) => a.time - b.time || a.seq - b.seq);
    return sorted.slice(-SHOWN).reverse();
  }

  async #lookUp() {
    const text = byId("feed-filter").value.trim();
    if (!text) return;
    try {
      const events = [];
      for (const { id } of (await query("requests", { any_id: text, limit: LOOKED_UP })).requests)
        events.push(...(await getTimeline(id)).events);
      if (!events.length || text !== byId("feed-filter").value.trim()) return;
      this.#lookedUp = events;
      this.drawLines();
    } catch (error) {
      // The page's own events are still filtered, and the connection shows what is wrong.
      if (!(error instanceof ApiError)) throw error;
    }
  }
}

const keyOf = ({ instance, seq, time, kind }) => (seq ? `${instance} ${seq}` : `${kind} ${time}`);

function line(event) {
  const id = event.request_id;
  const ids = el("span", "ids");
  if (id) {
    ids.append(leadingTo(toRequest(id), el("button", "link mono", id)), copyButton(id, "the id"));
    // The details have this button too, and a second stop on each line would slow the keyboard.
    ids.lastChild.tabIndex = -1;
  }
  return eventLine(event, shortTime(event.time), ids);
}
