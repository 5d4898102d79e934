// Where the requests of the time range lost their time, and to whom.

import { causeLabel } from "./delays.js";
import { byId, el, setMessage, setText, update } from "./dom.js";
import { NOT_KNOWN, count, duration, joined } from "./format.js";
import { requestLink, tenantLink } from "./links.js";
import { merged, table } from "./table.js";

const CULPRITS = 10;
const SUMS = ["seconds", "requests"];
const LOST = [
  ["Lost", "number", ({ seconds }) => duration(seconds)],
  ["Requests", "number", ({ requests }) => count(requests, null)],
];
const CAUSE_COLUMNS = [["Lost to", "", ({ cause }) => causeLabel(cause)], ...LOST];
const CULPRIT_COLUMNS = [
  ["Culprit", "", ({ request_id: id }) => requestLink(id)],
  ["Tenant", "name", ({ tenant }) => tenant && tenantLink(tenant)],
  ...LOST,
];

// `runs` are those of a summary.
export function drawLostTime(runs, period) {
  const all = (name, key) =>
    merged(
      runs.flatMap((run) => run[name]),
      key,
      SUMS,
    );
  const [causes, culprits] = [all("causes", "cause"), all("culprits", "request_id")];
  const isSampled = runs.some((run) => run.sampled);
  setText(byId("lost-time-period"), joined(period, isSampled && "estimated from a sample"));
  update(byId("lost-time-body"), [
    causes.length ? table(CAUSE_COLUMNS, causes, Infinity) : null,
    causes[0]?.advice ? el("p", "muted", causes[0].advice) : null,
    culprits.length ? table(CULPRIT_COLUMNS, culprits, CULPRITS, NOT_KNOWN) : null,
  ]);
  setMessage(byId("no-lost-time"), causes.length ? null : "No delay was recorded.");
  byId("lost-time").hidden = false;
}
