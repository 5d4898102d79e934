// Wires the connection and the address to the panels.

import { FILTERS, onNavigate, view } from "./address.js";
import { Connection } from "./connection.js";
import { Details } from "./details.js";
import { DrainControls } from "./drain.js";
import { Feed } from "./feed.js";
import { FilterControls } from "./filter_controls.js";
import { History } from "./history.js";
import { drawIncidents, routeHints } from "./incidents.js";
import { setUpKeys } from "./keyboard.js";
import { Listing } from "./listing.js";
import { Plots } from "./plots.js";
import { Requests } from "./requests.js";
import { Status } from "./status.js";
import { drawTiles } from "./tiles.js";
import { TokenRate } from "./token_rate.js";
import { Waterfall } from "./waterfall.js";

const WATERFALL_MS = 100;
const PANELS_MS = 500;

let hasState = false;
let lastEventAt = 0;
// Since when events are missing. Null once a listing has made up for them.
let missingSince = 0;

const connection = new Connection({
  onState(state) {
    rate.progressInterval = state.events.progress_interval_s ?? 1;
    plots.addState(state);
    plots.draw(state, state.time);
    drawTiles(state);
    waterfall.node = state.node.name;
    waterfall.hints = routeHints(state);
    drawIncidents(state);
    history.update(state);
    if (hasState) return;
    hasState = true;
    controls.draw();
    details.open();
  },
  onList(answer, time) {
    requests.replace(answer);
    rate.resume(missingSince ?? lastEventAt, time);
    missingSince = null;
    for (const { id, receivedAt, ttft, node } of requests.all) {
      if (ttft != null && node === waterfall.node) plots.addFirstToken(id, receivedAt + ttft, ttft);
    }
    waterfall.restart();
  },
  onEvent(event) {
    lastEventAt = event.time;
    requests.apply(event);
    feed.add(event);
    if (event.kind === "first_token_produced")
      plots.addFirstToken(event.request_id, event.time, event.data.ttft_s);
  },
  onGap(gap) {
    missingSince ??= lastEventAt;
    // A replay that starts with the oldest kept event is no news on a page that has just opened.
    if (lastEventAt) feed.addGap(gap, lastEventAt);
  },
  onProgressLost() {
    rate.markUncounted(lastEventAt - 1 - rate.progressInterval, lastEventAt);
  },
  onChange() {
    rate.followedUntil = connection.events.following ? Infinity : connection.now();
    status.draw();
    drain.draw();
  },
});

const nodeTime = () => connection.state?.time ?? Date.now() / 1000;
const rate = new TokenRate();
const requests = new Requests(rate);
const listing = new Listing(requests);
const plots = new Plots(requests, rate);
const waterfall = new Waterfall(listing);
const details = new Details(connection, listing, (id) => waterfall.select(id));
const feed = new Feed(requests, nodeTime);
const history = new History((events) => feed.setPast(events));
const controls = new FilterControls(nodeTime);
const status = new Status(connection);
const drain = new DrainControls(connection);

onNavigate((before, cause) => {
  if (!hasState || cause.isRename) return;
  const hasChanged = (key) => view[key] !== before[key];
  connection.replicas.followAddress(before);
  if (FILTERS.some(hasChanged)) {
    waterfall.restart();
    feed.drawLines();
    history.update(connection.state);
  }
  // Opening what is open asks the node again, which may have it by now.
  const isReopened = cause.opener && !FILTERS.some(hasChanged) && !cause.opener.closest("#details");
  if (["request", "incident"].some(hasChanged) || isReopened) details.open(cause);
});

function drawPanels() {
  feed.draw();
  status.draw();
  const known = requests.all;
  controls.offer([...history.tenants, ...known.map(({ tenant }) => tenant)], history.nodes);
}

setUpKeys(() => details.focus.closeLast());
// Drawing follows the clock and not the events, so its cost does not grow with traffic.
setInterval(() => document.hidden || waterfall.draw(connection.now() || nodeTime()), WATERFALL_MS);
setInterval(() => document.hidden || drawPanels(), PANELS_MS);
connection.run();
