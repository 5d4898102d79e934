// The list of incidents and standing notices.

import { byId, el, setList, setMessage } from "./dom.js";
import { count, dateAndTime, joined, plural, roughDuration, words } from "./format.js";
import { leadingTo, toIncident } from "./links.js";
import { startOf } from "./replicas.js";

// Servers that share a state folder list each other's incidents.
const isOwn = (entry, state) => (entry.node ?? state.node.name) === state.node.name;
export const isEarlier = (entry, state) =>
  isOwn(entry, state) && entry.node_id !== state.node.id && entry.time <= startOf(state);

export function drawIncidents(state) {
  const entries = state.incidents.map((entry) => ({
    ...entry,
    origin: isOwn(entry, state) ? isEarlier(entry, state) && "earlier run" : `node ${entry.node}`,
  }));
  setList(byId("incidents"), entries, ({ id, time, cause, summary, origin }) => {
    const heading = el(
      "span",
      "subject",
      el("strong", "bad", words(cause)),
      el("span", "muted", joined(origin, dateAndTime(time))),
    );
    return el("li", "", leadingTo(toIncident(id), el("button", "entry", heading, summary)));
  });
  const [newest] = state.incidents;
  const age = newest && roughDuration(Math.max(state.time - newest.time, 0));
  setMessage(
    byId("latest-incident"),
    age && `${plural(state.incidents.length, "incident")}, ${age} ago`,
  );
  if (newest) leadingTo(toIncident(newest.id), byId("latest-incident"));
  setMessage(byId("no-incidents"), state.incidents.length ? null : "No incidents are on record.");
  setList(byId("notices"), notices(state), ([tone, name, text]) =>
    el("li", "", el("code", tone, name), " ", text),
  );
}

const isRouteHint = (name) => name.startsWith("untracked:");

// What the node says of POST routes that answer and are not tracked.
export function routeHints({ node }) {
  return Object.keys(node.warnings)
    .filter(isRouteHint)
    .map((name) => node.warnings[name]);
}

function notices({ node, exporters, events }) {
  const each = (object, describe) =>
    Object.entries(object).map(([name, value]) => describe(name, value));
  return [
    ...each(node.warnings, (name, text) => [isRouteHint(name) ? "muted" : "warn", name, text]),
    ...each(exporters, (name, works) => !works && ["warn", name, "This exporter is failing."]),
    ...each(events.internal_errors, (name, n) => [
      "warn",
      name,
      `Errors inside inferpulse: ${count(n)}.`,
    ]),
    ...each(node.fallbacks, (name, text) => ["muted", name, text]),
  ].filter(Boolean);
}
