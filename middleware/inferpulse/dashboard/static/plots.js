// The plots, and the readings behind them.

import { byId, setChildren } from "./dom.js";
import { UNKNOWN, count, duration, gibibytes, joined, percent, plural, words } from "./format.js";
import { loadView } from "./load_curve.js";
import { Plot, WINDOW_S } from "./plot.js";

const MAX_FIRST_TOKENS = 5000;

export class Plots {
  #states = [];
  // By request id, since a request can be both listed and replayed.
  #firstTokens = new Map();
  #ttft = new Plot(duration, { isLog: true });
  #rate = new Plot(count);
  #kv = new Plot(percent, { max: 1 });
  #load = new Plot(percent, { max: 1 }).withKeys();
  #gpus = new Map();
  // Only for GPUs that have given such a reading.
  #activities = new Map();

  constructor(requests, rate) {
    Object.assign(this, { requests, rate });
  }

  addState({ time, cache, devices }) {
    const gpus = new Map(devices.map((gpu) => [gpu.id, gpuPoint(gpu)]));
    this.#states = this.#states.filter((one) => one.time >= time - WINDOW_S && one.time < time);
    this.#states.push({ time, kv: cache.usage_ratio, gpus });
    this.rate.forgetBefore(time - WINDOW_S - 1);
  }

  addFirstToken(id, time, value) {
    this.#firstTokens.set(id, { time, value });
    if (this.#firstTokens.size > MAX_FIRST_TOKENS)
      this.#firstTokens.delete(this.#firstTokens.keys().next().value);
  }

  draw(state, now) {
    const firstTokens = [...this.#firstTokens.values()].filter(
      ({ time }) => time >= now - WINDOW_S,
    );
    const age = now - Math.min(this.#states[0].time, ...firstTokens.map(({ time }) => time));
    const axis = { now, span: Math.min(Math.max(Math.ceil(age / 60), 1) * 60, WINDOW_S) };
    this.#ttft.draw({ ...axis, ...ttftView(firstTokens) });
    this.#rate.draw({ ...axis, ...rateView(this.rate.points(now, this.requests.inFlight)) });
    this.#kv.draw({ ...axis, ...this.#kvView(state) });
    this.#gpus = new Map(
      state.devices.map(({ id }) => [id, this.#gpus.get(id) ?? new Plot(percent, { max: 1 })]),
    );
    const shown = [this.#ttft, this.#rate, this.#kv];
    if (state.forecast && (state.forecast.load ?? state.targets.attainment_ratio) != null) {
      this.#load.draw(loadView(state));
      shown.push(this.#load);
    }
    for (const gpu of state.devices) {
      const plot = this.#gpus.get(gpu.id);
      plot.node.dataset.gpu = gpu.status;
      plot.draw({ ...axis, ...this.#gpuView(gpu) });
      shown.push(plot);
      if (gpu.sm_activity_ratio != null && !this.#activities.has(gpu.id))
        this.#activities.set(gpu.id, new Plot(percent, { max: 1 }));
      const activity = this.#activities.get(gpu.id);
      activity?.draw({ ...axis, ...this.#activityView(gpu) });
      if (activity) shown.push(activity);
    }
    setChildren(
      byId("plots"),
      shown.map(({ node }) => node),
    );
  }

  #points(read) {
    return this.#states.map((state) => ({ time: state.time, value: read(state) }));
  }

  #kvView({ cache, capacity, engine }) {
    const size = engine.kv_capacity_tokens;
    const free =
      capacity.free_kv_tokens == null ? "" : `${count(capacity.free_kv_tokens)} free of `;
    return {
      title: "KV cache use",
      value: percent(cache.usage_ratio),
      note: joined(
        cache.under_pressure && "under pressure",
        size != null && `${free}${count(size)} tokens`,
      ),
      blank: "No reading from the engine",
      series: [{ style: "line", points: this.#points((state) => state.kv) }],
    };
  }

  #gpuView(gpu) {
    const unit = (value, name) => (value == null ? null : `${count(value)} ${name}`);
    const slowed = gpu.clock_reasons?.filter((reason) => reason !== "idle") ?? [];
    const read = (field) => this.#points((state) => state.gpus.get(gpu.id)?.[field]);
    return {
      title: joined(`${gpu.parent ? "MIG on GPU" : "GPU"} ${gpu.index}`, gpu.name),
      value: gpu.status === "ok" ? percent(gpu.utilization_ratio) : words(gpu.status),
      note: joined(
        ...gpu.reasons.map(words),
        gpu.memory_used_bytes == null
          ? `memory ${UNKNOWN}`
          : `${gibibytes(gpu.memory_used_bytes)} of ${gibibytes(gpu.memory_total_bytes)} (dashed)`,
        gpu.memory_source === "host" && "the host's memory",
        gpu.memory_neighbour_bytes > 0 &&
          `${gibibytes(gpu.memory_neighbour_bytes)} held by neighbours`,
        unit(gpu.temperature_celsius, "°C"),
        unit(gpu.power_watts, "W"),
        ...slowed.map(words),
        ...Object.keys(gpu.xids).map((number) => `Xid ${number}`),
      ),
      blank: "No reading from the driver",
      series: [
        { style: "line", label: "busy", points: read("busy") },
        { style: "dashed other", label: "memory", points: read("memory") },
      ],
    };
  }

  #activityView(gpu) {
    const read = (field) => this.#points((state) => state.gpus.get(gpu.id)?.[field]);
    return {
      title: `Activity of ${gpu.parent ? "MIG on GPU" : "GPU"} ${gpu.index}`,
      value: gpu.workload == null ? UNKNOWN : words(gpu.workload),
      note: joined(
        `SM ${percent(gpu.sm_activity_ratio)}`,
        `tensor ${percent(gpu.tensor_activity_ratio)} (dashed)`,
        `memory bandwidth ${percent(gpu.memory_bandwidth_ratio)} (dotted)`,
      ),
      blank: "No reading from the driver",
      series: [
        { style: "line", label: "SM", points: read("sm") },
        { style: "dashed", label: "tensor", points: read("tensor") },
        { style: "dotted other", label: "bandwidth", points: read("bandwidth") },
      ],
    };
  }
}

function gpuPoint(gpu) {
  return {
    busy: gpu.utilization_ratio,
    memory: memoryShare(gpu),
    sm: gpu.sm_activity_ratio,
    tensor: gpu.tensor_activity_ratio,
    bandwidth: gpu.memory_bandwidth_ratio,
  };
}

function memoryShare({ memory_used_bytes: used, memory_total_bytes: total }) {
  return used != null && total ? used / total : null;
}

function ttftView(points) {
  const sorted = points.map(({ value }) => value).sort((a, b) => a - b);
  const percentile = (share) => duration(sorted[Math.ceil(share * sorted.length) - 1]);
  return {
    title: "Time to first token",
    value: percentile(0.5),
    note: sorted.length
      ? `median of ${plural(sorted.length, "request")} · p95 ${percentile(0.95)}`
      : "",
    blank: "No first token in the last 5 min",
    series: [{ style: "dots", points }],
  };
}

function rateView(points) {
  const last = points.at(-1);
  const only = (keep) =>
    points.map((point, at) => ({ ...point, value: keep(point, at) ? point.value : null }));
  const bounded = (point) => point?.exact === false;
  return {
    title: "Output token rate",
    value: last?.value == null ? UNKNOWN : `${last.exact ? "" : "≥ "}${count(last.value)} tok/s`,
    note: points.some(bounded)
      ? "dashed or blank where some output has no count"
      : "all requests together",
    blank: points.length ? "No token counts from the server" : "Measuring",
    series: [
      { style: "line", points: only((point) => point.exact) },
      {
        style: "dashed",
        label: "at least",
        points: only((point, at) => bounded(point) || bounded(points[at + 1])),
      },
    ],
  };
}
