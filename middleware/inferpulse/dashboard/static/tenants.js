// What each tenant used, how often it met its targets, and what it cost others.

import { byId, el, setMessage, setText, update } from "./dom.js";
import { NOT_KNOWN, count, duration, energy, joined, percent, words } from "./format.js";
import { tenantLink } from "./links.js";
import { merged, table } from "./table.js";

const SHOWN = 200;

const figure = (name, format) => (row) => (row[name] == null ? null : format(row[name]));
const COLUMNS = [
  ["Tenant", "name", ({ tenant }) => (tenant ? tenantLink(tenant) : el("span", "muted", "none"))],
  ["Requests", "number", figure("requests", count)],
  ["Uncounted", "number", figure("uncounted_requests", count)],
  ["Input", "number", figure("input_tokens", count)],
  ["Cached", "number", figure("cached_tokens", count)],
  ["Output", "number", figure("output_tokens", count)],
  ["GPU time", "number", figure("gpu_seconds", duration)],
  ["Energy", "number", figure("energy_joules", energy)],
  ["Cost others", "number", figure("seconds", duration)],
  ["On target", "number", attainment],
  ["Most misses", "", ({ most }) => most && `${words(most.cause)} (${count(most.requests)})`],
];

// `runs` are those of a summary.
export function drawTenants(usage, runs, period) {
  const rows = new Map(usage.tenants.map((row) => [row.tenant, { ...row }]));
  // One whose every request was refused has used nothing, and has still missed its targets.
  const add = (tenant, values) => rows.set(tenant, { tenant, ...rows.get(tenant), ...values });
  const targets = runs.flatMap((run) => run.targets);
  for (const { tenant, met, missed } of merged(targets, "tenant", ["met", "missed"])) {
    const misses = targets
      .filter((one) => one.tenant === tenant)
      .flatMap((one) => Object.entries(one.misses))
      .map(([cause, requests]) => ({ cause, requests }));
    if (met + missed) add(tenant, { met, missed, most: merged(misses, "cause", ["requests"])[0] });
  }
  const costs = runs.flatMap((run) => run.tenants);
  for (const { tenant, seconds } of merged(costs, "tenant", ["seconds"])) add(tenant, { seconds });
  setText(
    byId("tenants-period"),
    joined(period, usage.rounded && "older totals are rounded in time"),
  );
  update(byId("tenants-body"), [
    rows.size ? table(COLUMNS, [...rows.values()], SHOWN, NOT_KNOWN) : null,
  ]);
  setMessage(byId("no-tenants"), rows.size ? null : "No request has ended in this time.");
  byId("tenants").hidden = false;
}

function attainment({ met, missed }) {
  if (met == null) return null;
  const ratio = met / (met + missed);
  return el("span", attainmentTone(ratio), `${percent(ratio)} of ${count(met + missed)}`);
}

export const attainmentTone = (ratio) => (ratio < 0.9 ? "bad" : ratio < 0.99 ? "warn" : "good");
