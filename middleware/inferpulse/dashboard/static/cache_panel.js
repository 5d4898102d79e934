// What the prefix cache did for the prompts of the time range, and why it missed the rest.

import {
  COUNTS,
  countSwatch,
  countsBar,
  partLabel,
  promptTokens,
  reasonLabel,
} from "./cache_counts.js";
import { curveView } from "./cache_curve.js";
import { byId, el, setMessage, setText, update } from "./dom.js";
import { NOT_KNOWN, count, duration, percent, plural } from "./format.js";
import { tenantLink } from "./links.js";
import { Plot } from "./plot.js";
import { table } from "./table.js";
import { tenantName } from "./tenants.js";
import { TrendAxis } from "./trend_axis.js";

// One for each tenant that is plotted.
const STYLES = ["line", "dashed other", "dotted third", "broken fourth"];
const TENANTS = 200;
const MISSES = 10;

const TENANT = ["Tenant", "name", tenantName];
const heading = (name) => el("span", "", countSwatch(name), name[0].toUpperCase() + name.slice(1));
const tenantColumns = () => [
  TENANT,
  ["Hit", "number", (row) => percent(row.hit_ratio, null)],
  ["Prompt tokens", "shares", countsBar],
  ...COUNTS.map((name) => [heading(name), "number", (row) => count(row[name])]),
];
const MISSED = [
  ["Tokens", "number", ({ tokens }) => count(tokens)],
  ["Took", "number", ({ seconds }) => duration(seconds, null)],
  ["Requests", "number", ({ requests }) => count(requests)],
];
const EVICTED_BY = ["Evicted by", "name", ({ evicted_by: by }) => by && tenantLink(by)];
const PART = ["Part", "", (row) => partLabel(row.changed_at)];
const REASON = ["Reason", "", (row) => reasonLabel(row.other_reason)];

export class CachePanel {
  #axis = new TrendAxis();
  #hits = new Plot(percent, { max: 1 }, (from, to) => this.#axis.zoom(from, to)).withKeys();
  #curve = new Plot(percent, { max: 1 }).withKeys();
  // The id of the node that last had something to show.
  #knownOn = null;

  constructor() {
    byId("cache-plots").append(this.#hits.node, this.#curve.node);
  }

  // `found` is from `/pulse/cache`, or null if no request in the range says how it used the cache.
  // The panel stays away until one does, since not every engine reports on its cache.
  draw(found, trend, period, nodeId) {
    const isKnown = Boolean(found?.requests);
    if (isKnown) this.#knownOn = nodeId;
    byId("cache").hidden = this.#knownOn !== nodeId;
    byId("cache-body").hidden = !isKnown;
    setText(byId("cache-period"), period);
    const nothing = "How requests used the cache in this time is not known.";
    setMessage(byId("no-cache"), isKnown ? null : nothing);
    setMessage(byId("cache-gaps"), isKnown ? gaps(found) : null);
    if (!isKnown) return;
    this.#drawHits(found, trend);
    this.#curve.draw(curveView(found));
    update(byId("cache-tenants"), [table(tenantColumns(), found.tenants, TENANTS, NOT_KNOWN)]);
    drawMisses("cache-evictions", [EVICTED_BY, TENANT], found.evictions, evictionCost(found));
    drawMisses("cache-changes", [PART, TENANT], found.changed_at);
    drawMisses("cache-others", [REASON, TENANT], found.other_reasons);
  }

  #drawHits(found, trend) {
    this.#axis.set(trend);
    const { tenants } = found;
    // By name, so that two tenants do not trade colours as one overtakes the other.
    const plotted = tenants
      .slice(0, STYLES.length)
      .map(({ tenant }) => tenant)
      .sort();
    const ratioOf = (tenant) => (point) =>
      point.cache.find((one) => one.tenant === tenant)?.hit_ratio;
    const some = ` The ${plotted.length} largest of ${count(tenants.length)} tenants are drawn.`;
    const tokens = plural(promptTokens(found), "prompt token");
    this.#hits.draw({
      ...this.#axis.view,
      title: "Hit ratio over time",
      value: percent(found.hit_ratio),
      note: `Of ${tokens}.${tenants.length > plotted.length ? some : ""}`,
      blank: "Not known in this range",
      hasKey: plotted.some(Boolean),
      series: plotted.map((tenant, at) =>
        this.#axis.series(tenant ?? "no tenant", STYLES[at], ratioOf(tenant)),
      ),
    });
  }
}

function drawMisses(id, columns, rows, note = null) {
  update(byId(id), [
    rows.length ? table([...columns, ...MISSED], rows, MISSES, NOT_KNOWN) : null,
    rows.length ? null : el("p", "muted note", "None was found."),
    note && el("p", "muted note", note),
  ]);
}

function evictionCost({ eviction_delays: delays }) {
  const lost = delays.reduce((sum, { seconds }) => sum + (seconds ?? 0), 0);
  return lost ? `Evictions cost ${duration(lost)}, with the waits behind that work.` : null;
}

function gaps(found) {
  const { unexplained_requests: unknown, expired, curve_tokens: estimated } = found;
  const tokens = promptTokens(found);
  const sentences = [
    unknown && `This leaves out ${plural(unknown, "request")} whose use of the cache is not known.`,
    expired && `It lacks at least ${plural(expired, "request")} of which only usage is kept.`,
    estimated &&
      estimated < tokens &&
      `The estimate rests on ${percent(estimated / tokens)} of the prompt tokens.`,
  ];
  return sentences.filter(Boolean).join(" ");
}
