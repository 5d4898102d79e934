// The list of requests. Only the rows on screen exist in the page.

import { go, view } from "./address.js";
import { legend } from "./bars.js";
import { isEviction } from "./delays.js";
import { byId, el, percentWidth, setChildren, setList, setMessage, setText } from "./dom.js";
import { isFiltered } from "./filters.js";
import { count, duration, roundUp, shortTime, withoutDate } from "./format.js";
import { toRequest } from "./links.js";
import { UpdatePause } from "./update_pause.js";
import { Row, otherNode } from "./waterfall_row.js";

const TICK_PX = 80;
// About the width of a character of a tick's label.
const CHARACTER_PX = 6.5;

export class Waterfall {
  // Sentences that say why the list may be empty.
  hints = [];
  // The name of the one that is shown.
  node = null;
  #list = byId("rows");
  #updatePause = new UpdatePause(this.#list);
  #evictionKey = el("span", "", el("i", "delay swatch evicted"), "lost to a cache eviction");
  #order = [];
  #rows = new Map();
  #selected = null;
  #isAxisChosen = false;
  #now = 0;
  #size = { height: 0, axis: 0, row: 1 };

  constructor(listing) {
    this.listing = listing;
    const open = (id, cause) => go(toRequest(id), { cause: { opener: this.#list, ...cause } });
    byId("legend").append(
      ...legend(),
      el("span", "", el("i", "delay swatch caused"), "lost to a culprit"),
      this.#evictionKey,
      el("span", "", el("i", "delay swatch"), "other time lost"),
      el("span", "", "– unknown"),
    );
    byId("newer").addEventListener("click", () => {
      this.#list.focus();
      this.restart();
    });
    byId("axis-mode").addEventListener("change", () => {
      this.#isAxisChosen = true;
      this.#drawRows();
    });
    this.#list.addEventListener("scroll", () => this.#drawRows());
    this.#list.addEventListener("click", ({ target }) => {
      const id = target.closest(".row")?.dataset.id;
      if (id && !target.dataset.to) open(id, { keepsFocus: true });
    });
    this.#list.addEventListener("keydown", (event) => {
      if (event.key === "Enter" && this.#selected) open(this.#selected);
      else if (this.#step(event.key)) event.preventDefault();
    });
    const observer = new ResizeObserver(() => {
      const row = parseFloat(getComputedStyle(this.#list).getPropertyValue("--row"));
      this.#size = { height: this.#list.clientHeight, axis: byId("axis").clientWidth, row };
      this.#drawRows();
    });
    observer.observe(this.#list);
  }

  restart() {
    this.#list.scrollTop = 0;
    this.#updatePause.release();
    this.#order = [];
    // The slowest requests lie far apart in time.
    if (!this.#isAxisChosen) byId("axis-mode").value = view.order ? "arrival" : "clock";
    this.draw(this.#now);
  }

  select(id) {
    this.#selected = id;
    this.#drawRows();
  }

  draw(now) {
    this.#now = now;
    const matching = this.listing.matching(now, this.node);
    const isScrolled = this.#list.scrollTop > 0;
    const isPaused = this.#order.length > 0 && (isScrolled || this.#updatePause.active);
    if (!isPaused) this.#order = matching;
    const shown = new Set(this.#order);
    const newer = matching.filter((request) => !shown.has(request)).length;
    // A range that has ended gets no new rows, so there is nothing to pause.
    const isLive = !view.until || newer > 0;
    byId("list-paused").hidden = !(isPaused && isLive);
    setText(byId("pause-reason"), `Paused while ${isScrolled ? "scrolled" : "you pick a row"}`);
    setMessage(byId("newer"), newer ? `Show ${count(newer)} newer` : null);
    const { isReady } = this.listing;
    setText(byId("request-count"), isReady ? this.listing.describeCount(shown.size) : "");
    setMessage(byId("no-requests"), shown.size ? null : this.#whyEmpty());
    setList(byId("list-problems"), this.listing.problems, (text) => el("li", "banner warn", text));
    this.#evictionKey.hidden = !this.#order.some(({ delays }) => delays.some(isEviction));
    this.#drawLabelHeadings();
    this.#drawRows();
  }

  // Rows get a second line only if some have something to put there.
  #drawLabelHeadings() {
    const hasCallers = this.#order.some((one) => one.clientId);
    const hasTenants = this.#order.some((one) => one.tenant);
    const hasNodes = this.#order.some((one) => otherNode(one, this.node));
    byId("caller-heading").hidden = !hasCallers;
    byId("tenant-heading").hidden = !hasTenants;
    byId("requests").classList.toggle("labelled", hasCallers || hasTenants || hasNodes);
  }

  #whyEmpty() {
    if (this.listing.error) return this.listing.error;
    if (!this.listing.isReady) return "Waiting for the node.";
    if (isFiltered()) return "No request matches this filter.";
    return ["No requests yet. Each one shows here as it arrives.", ...this.hints].join(" ");
  }

  #drawRows() {
    const first = Math.floor(this.#list.scrollTop / this.#size.row);
    const fitting = Math.ceil(this.#size.height / this.#size.row) + 1;
    const visible = this.#order.slice(first, first + fitting);
    const scale = { ...this.#drawAxis(visible), now: this.#now, node: this.node };
    this.#rows = new Map(
      visible.map((request) => [request, this.#rows.get(request) ?? new Row(request)]),
    );
    visible.forEach((request, offset) => {
      const row = this.#rows.get(request);
      row.node.style.top = `${(first + offset) * this.#size.row}px`;
      row.node.ariaSelected = String(request.id === this.#selected);
      row.node.ariaPosInSet = first + offset + 1;
      row.node.ariaSetSize = this.#order.length;
      row.draw(request, scale);
    });
    byId("row-space").style.height = `${this.#order.length * this.#size.row}px`;
    setChildren(
      byId("row-space"),
      [...this.#rows.values()].map(({ node }) => node),
    );
    const active = visible.some(({ id }) => id === this.#selected);
    this.#list.setAttribute("aria-activedescendant", active ? `row-${this.#selected}` : "");
    this.listing.requests.refreshPhases(visible);
  }

  // The scale fits the rows on screen. A null origin starts each row at its own arrival.
  #drawAxis(visible) {
    const byClock = byId("axis-mode").value === "clock";
    const origin = byClock ? Math.min(...visible.map((request) => request.receivedAt)) : null;
    const ends = visible.map(
      (request) => request.duration(this.#now) + (byClock ? request.receivedAt - origin : 0),
    );
    const span = Math.max(...ends, 0.001);
    const step = roundUp(span / Math.max(this.#size.axis / TICK_PX, 1));
    const time = byClock && visible.length ? shortTime(origin) : "arrival";
    const start = time.length * CHARACTER_PX < this.#size.axis ? time : withoutDate(time);
    const ticks = visible.length ? [["0%", start]] : [];
    const pixels = (seconds) => (seconds / span) * this.#size.axis;
    for (let at = step; visible.length && pixels(span - at) > TICK_PX * 0.7; at += step) {
      if (pixels(at) > start.length * CHARACTER_PX + 8)
        ticks.push([percentWidth(at / span), `+${duration(at).replace(/\.0+ /, " ")}`]);
    }
    setList(byId("axis"), ticks, ([left, label]) => {
      const tick = el("span", "", label);
      tick.style.left = left;
      return tick;
    });
    return { origin, span };
  }

  #step(key) {
    const page = Math.floor(this.#size.height / this.#size.row);
    const move = {
      ArrowDown: 1,
      ArrowUp: -1,
      PageDown: page,
      PageUp: -page,
      Home: -Infinity,
      End: Infinity,
    }[key];
    if (!move || !this.#order.length) return false;
    const from = this.#order.findIndex(({ id }) => id === this.#selected);
    const to = Math.min(Math.max(from + move, 0), this.#order.length - 1);
    const lowest = (to + 1) * this.#size.row - this.#size.height;
    this.#list.scrollTop = Math.min(Math.max(this.#list.scrollTop, lowest), to * this.#size.row);
    this.select(this.#order[to].id);
    return true;
  }
}
