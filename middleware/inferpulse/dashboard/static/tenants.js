// What each tenant used, how often it met its targets, and what it cost others.

import { byId, el, setMessage, setText, update } from "./dom.js";
import { NOT_KNOWN, count, duration, energy, joined, percent, words } from "./format.js";
import { tenantLink } from "./links.js";
import { table } from "./table.js";

const SHOWN = 200;

const figure = (name, format) => (row) => (row[name] == null ? null : format(row[name]));
export const tenantName = ({ tenant }) =>
  tenant ? tenantLink(tenant) : el("span", "muted", "none");
const COLUMNS = [
  ["Tenant", "name", tenantName],
  ["Requests", "number", figure("requests", count)],
  ["Uncounted", "number", figure("uncounted_requests", count)],
  ["Input", "number", figure("input_tokens", count)],
  ["Cached", "number", figure("cached_tokens", count)],
  ["Output", "number", figure("output_tokens", count)],
  ["GPU time", "number", figure("gpu_seconds", duration)],
  ["Energy", "number", figure("energy_joules", energy)],
  ["Cost others", "number", figure("costOthers", duration)],
  ["Lost to others", "number", figure("lostToOthers", duration)],
  ["On target", "number", attainment],
  ["Most misses", "", ({ most }) => most && `${words(most[0])} (${count(most[1])})`],
];

// `chosen` is the tenant that the summary is of, if it is of one.
export function drawTenants(usage, summary, chosen, period) {
  const rows = new Map(usage.tenants.map((row) => [row.tenant, { ...row }]));
  // One whose every request was refused has used nothing, and has still missed its targets.
  const add = (tenant, values) => rows.set(tenant, { tenant, ...rows.get(tenant), ...values });
  for (const { tenant, met, missed, misses } of summary.targets)
    if (met + missed) add(tenant, { met, missed, most: Object.entries(misses)[0] });
  for (const { tenant, seconds } of summary.victims) add(tenant, { lostToOthers: seconds });
  if (chosen && summary.cost_others)
    add(usage.tenants[0]?.tenant ?? chosen, { costOthers: summary.cost_others.seconds });
  for (const { tenant, seconds } of chosen ? [] : summary.tenants)
    add(tenant, { costOthers: seconds });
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
