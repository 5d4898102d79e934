// Reads the trend, summary, usage and prefix cache of the time range, and keeps them current.

import { view } from "./address.js";
import { describe, query } from "./api.js";
import { CachePanel } from "./cache_panel.js";
import { byId, el, setList, setText } from "./dom.js";
import { hasRange, keyOf, timeRange } from "./filters.js";
import { dateAndTime, plural } from "./format.js";
import { drawLostTime } from "./lost_time.js";
import { drawTenants } from "./tenants.js";
import { Trends } from "./trends.js";

const LIVE_S = 3600;
const SHORTEST_S = 60;
const REFRESH_MS = 3000;
const IDLE_REFRESH_MS = 60_000;
// A page rests this many times as long as its last answers took, to spare a large history.
const REST_FACTOR = 20;
const PANELS = ["trends", "tenants", "lost-time", "cache"];

export class History {
  // The names in the range.
  tenants = [];
  nodes = [];
  #trends = new Trends();
  #cache = new CachePanel();
  #key = null;
  #isReading = false;
  #read = { totals: null, at: 0, tookMs: 0, isFinal: false };
  #problems = [];

  // `onEvents` gets the node's own events of a range that was chosen.
  constructor(onEvents) {
    this.onEvents = onEvents;
  }

  // Call it with each state, and when the address changes.
  async update(state) {
    this.state = state;
    this.#drawProblems();
    const key = `${keyOf(["since", "until", "tenant", "runs"])} ${state.node.id}`;
    const totals = JSON.stringify(state.totals);
    const isNew = key !== this.#key;
    if (isNew) setBusy(true);
    if (this.#isReading || document.hidden || !(isNew || this.#isDue(totals))) return;
    [this.#key, this.#isReading] = [key, true];
    const began = performance.now();
    const range = timeRange(state.time);
    let failure = null;
    try {
      if (range.error) this.#drawNothing("");
      else if (state.history.enabled) await this.#readRange(state, range);
      else await this.#readMemory(state);
    } catch (error) {
      failure = `History could not be read. ${describe(error)}`;
      if (isNew) this.#drawNothing("");
      this.#problems = [failure];
    }
    const at = performance.now();
    const isFinal = !failure && range.until < state.time - LIVE_S && range.until !== null;
    this.#read = { totals: failure ? null : totals, at, tookMs: at - began, isFinal };
    this.#isReading = false;
    setBusy(false);
    this.update(this.state);
  }

  #isDue(totals) {
    const { at, tookMs, isFinal } = this.#read;
    const least = totals === this.#read.totals ? IDLE_REFRESH_MS : REFRESH_MS;
    return !isFinal && performance.now() - at >= Math.max(least, tookMs * REST_FACTOR);
  }

  // One call at a time, since the browser has few connections.
  async #readRange(state, range) {
    const isLive = !hasRange();
    const until = range.until ?? state.time + 1;
    const since = isLive ? state.time - LIVE_S : (range.since ?? 0);
    const selection = { since, until, tenant: view.tenant, node: view.runs };
    const summary = await query("summary", selection);
    const usage = await query("usage", selection);
    // Unless both ends were chosen, no room goes to the time before history begins.
    const oldest = Math.min(summary.oldest_at ?? until, until - SHORTEST_S);
    const first = range.since && range.until ? since : Math.max(since, oldest);
    const trend = await query("trend", { ...selection, since: first });
    const { nodes: runs, total } = summary;
    const cache = total.cache ? await query("cache", selection) : null;
    this.tenants = usage.tenants.map(({ tenant }) => tenant);
    if (!view.runs) this.nodes = [state.node.name, ...runs.map(({ node }) => node)];
    this.#problems = [summary, usage, trend, cache].flatMap((one) => one?.problems ?? []);
    this.#trends.draw(trend, total);
    const period = isLive ? "last hour" : "in the range";
    drawTenants(usage, total, view.tenant, period);
    drawLostTime(total, period);
    this.#cache.draw(cache, trend, period, state.node.id);
    this.onEvents(isLive ? [] : total.events);
    const others = new Set(runs.map(({ node }) => node).filter((name) => name !== state.node.name));
    const begins = summary.oldest_at > since && dateAndTime(summary.oldest_at);
    const sentences = [
      isLive && "Trends, tenants and time lost are of the last hour.",
      !isLive && begins && `History begins at ${begins}.`,
      others.size &&
        `Includes ended runs of ${[...others].join(", ")}, from the same state folder.`,
      summary.expired && `Of at least ${plural(summary.expired, "request")}, only usage is kept.`,
    ];
    setText(byId("range-note"), sentences.filter(Boolean).join(" "));
  }

  async #readMemory(state) {
    const usage = await query("usage", { tenant: view.tenant });
    this.tenants = usage.tenants.map(({ tenant }) => tenant);
    this.#drawNothing("History is off, so there are no trends, and only recent requests are kept.");
    const { tenants, ...all } = state.targets;
    const targets = (tenants.length ? tenants : [{ tenant: null, ...all }])
      .filter(({ tenant }) => !view.tenant || tenant === view.tenant)
      .map((row) => ({ ...row, misses: Object.fromEntries(row.misses.map(Object.values)) }));
    const period = "since the start; targets in the last 5 min";
    drawTenants(usage, { targets, tenants: [], victims: [] }, view.tenant, period);
  }

  #drawNothing(note) {
    this.#problems = [];
    setText(byId("range-note"), note);
    for (const id of PANELS) byId(id).hidden = true;
    this.onEvents([]);
  }

  #drawProblems() {
    const { history, node } = this.state;
    const warnings = Object.entries(node.warnings).filter(([key]) => key.startsWith("history"));
    const isBroken = history.enabled && history.working === false;
    const problems = [
      isBroken && "History is not being written, so requests may be missing from what is below.",
      ...warnings.map(([, text]) => text),
      ...this.#problems,
    ];
    setList(byId("history-problems"), [...new Set(problems.filter(Boolean))], (text) =>
      el("li", "banner warn", text),
    );
  }
}

// What is shown is still of the range before.
function setBusy(isBusy) {
  for (const id of PANELS) byId(id).setAttribute("aria-busy", isBusy);
}
