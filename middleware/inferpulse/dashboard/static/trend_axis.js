// The time axis of the plots that are drawn from `/pulse/trend`.

import { go } from "./address.js";
import { isoTime } from "./filters.js";
import { dateAndTime, rangeEnds } from "./format.js";

// A line goes on across intervals with no requests, up to this share of the range.
const LONGEST_GAP = 0.1;
// With more starts than this, their labels would run into each other.
const LABELLED_RUNS = 3;

export class TrendAxis {
  // A plot's view gets these fields.
  view = null;
  #interval = 1;
  #kept = [];

  set({ points, interval_s: interval, oldest_at: oldest, runs }) {
    this.#interval = interval;
    // Nothing is known of the time before history begins.
    this.#kept = points.filter(({ time }) => oldest !== null && time + interval > oldest);
    const [start, end] = [points[0]?.time ?? 0, (points.at(-1)?.time ?? 0) + interval];
    this.view = {
      now: end,
      span: end - start,
      breakAfter: Math.max(interval * 1.5, (end - start) * LONGEST_GAP),
      barWidth: interval,
      ends: rangeEnds(start, end),
      marks: runs.map((run) => runMark(run, runs.length <= LABELLED_RUNS)),
    };
  }

  // `read` gives the value at one of the trend's points.
  series(label, style, read) {
    const half = this.#interval / 2;
    const points = this.#kept
      .map((one) => ({ time: one.time + half, labelTime: one.time, value: read(one) }))
      .filter(({ value }) => value != null);
    return { label, style, points };
  }

  zoom(from, to) {
    const step = this.#interval;
    const [since, until] = [Math.floor(from / step), Math.floor(to / step) + 1];
    go({ since: isoTime(since * step), until: isoTime(until * step) });
  }
}

function runMark({ time, node, node_id: id, changed }, isLabelled) {
  const changes = changed.length ? ` It changed ${changed.join(", ")}.` : "";
  const title = `Run ${id} of ${node} started at ${dateAndTime(time)}.${changes}`;
  return { time, label: isLabelled ? "start" : "", title };
}
