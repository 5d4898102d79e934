// Where the requests of the time range lost their time, and to whom.

import { causeLabel } from "./delays.js";
import { byId, el, setMessage, setText, update } from "./dom.js";
import { NOT_KNOWN, count, duration } from "./format.js";
import { requestLink, tenantLink } from "./links.js";
import { table } from "./table.js";

const CULPRITS = 10;
const LOST = [
  ["Lost", "number", ({ seconds }) => duration(seconds)],
  ["Requests", "number", ({ requests }) => count(requests)],
];
const CAUSE_COLUMNS = [["Lost to", "", ({ cause }) => causeLabel(cause)], ...LOST];
const CULPRIT_COLUMNS = [
  ["Culprit", "", ({ request_id: id }) => requestLink(id)],
  ["Tenant", "name", ({ tenant }) => tenant && tenantLink(tenant)],
  ...LOST,
];

export function drawLostTime({ causes, culprits, advice }, period) {
  setText(byId("lost-time-period"), period);
  update(byId("lost-time-body"), [
    causes.length ? table(CAUSE_COLUMNS, causes, Infinity) : null,
    advice ? el("p", "muted", advice) : null,
    culprits.length ? table(CULPRIT_COLUMNS, culprits, CULPRITS, NOT_KNOWN) : null,
  ]);
  setMessage(byId("no-lost-time"), causes.length || advice ? null : "No delay was recorded.");
  byId("lost-time").hidden = false;
}
