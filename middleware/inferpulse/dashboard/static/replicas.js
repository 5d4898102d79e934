// Which node the page shows, and which others answer at the same address.
//
// A page shows one node for as long as it is loaded, and follows that node through a restart.
// Changing to another loads the page again, so nothing of the first can be left on it.

import { addressOf, go, setAddress, setShownNode, view } from "./address.js";
import { ApiError, OtherNodeError, findReplicas, get, pin, seenNodes } from "./api.js";
import { recall, remember } from "./storage.js";

// A start time is worked out from two clocks.
const SLACK_S = 0.1;
// Replicas come and go, and the menu must not gather all that ever were.
const FORGET_MS = 600_000;

export const startOf = ({ time, node }) => time - node.uptime_s;
const isCalled = (node, nameOrId) => node.name === nameOrId || node.id === nameOrId;

export class Replicas {
  // Each node is {id, name, startedAt}. The name is null if the node refused our token.
  shown = null;
  // The name of a node that was asked for and not found.
  missing = null;
  // The nodes that answered in place of ours, at the last try.
  answering = [];
  restartedAt = null;
  #others = new Map();
  #lastSeenAt = 0;
  #isDescribing = false;

  get others() {
    return [...this.#others.values()];
  }

  // Replicas on one host have the same name, unless they were given their own.
  label({ id, name }) {
    return name === null ? `with id ${id}` : this.#isShared(name) ? `${name} (${id})` : name;
  }

  // The state of the node that is shown.
  async readState() {
    const state = this.shown ? await this.#readAgain() : await this.#choose();
    pin(this.shown.id, true);
    this.answering = [];
    this.#lastSeenAt = state.time;
    this.#describeInBackground();
    return state;
  }

  async findOthers() {
    await findReplicas();
    await this.#describe([...seenNodes.keys()]);
    return this.others;
  }

  switchTo(node, changes = { request: "", incident: "" }) {
    remember("node", JSON.stringify(node));
    setAddress(addressOf({ ...changes, runs: "", node: this.#keyOf(node) }), { push: true });
    location.reload();
  }

  // A pasted link, or Back, may name another node.
  followAddress(before) {
    const isOther = view.node && this.shown && !isCalled(this.shown, view.node);
    if (isOther && view.node !== before.node) location.reload();
  }

  async #choose() {
    const last = JSON.parse(recall("node"));
    const wanted = last && (!view.node || isCalled(last, view.node)) ? last : null;
    const names = [wanted?.id, view.node, wanted?.name].filter(Boolean);
    let state = await get("state");
    this.#others.set(state.node.id, nodeOf(state));
    if (names.length && !isCalled(state.node, names[0])) {
      const nodes = await this.findOthers();
      const found = names.map((name) => nodes.find((node) => isCalled(node, name))).find(Boolean);
      if (found) state = await get("state", { node: found.id });
      else this.missing = wanted?.name ?? names.at(-1);
    }
    return this.#show(state);
  }

  async #readAgain() {
    try {
      return await get("state", { node: this.shown.id });
    } catch (error) {
      this.answering = [];
      if (!(error instanceof OtherNodeError)) throw error;
      pin(this.shown.id, false);
      await this.#describe(error.nodeIds);
      const answering = error.nodeIds.map((id) => this.#others.get(id)).filter(Boolean);
      const next = answering.find((node) => this.#isRestart(node));
      for (const { id } of this.others) if (!error.nodeIds.includes(id)) this.#forget(id);
      this.answering = answering.filter((node) => node !== next);
      if (!next) throw error;
      const state = await get("state", { node: next.id });
      this.#forget(this.shown.id);
      this.restartedAt = next.startedAt;
      this.#show(state);
      // The address may have named the run that has ended.
      go({}, { replace: true });
      return state;
    }
  }

  // One that ran at the same time as ours is another replica, whatever its name.
  #isRestart({ name, startedAt }) {
    return name === this.shown.name && startedAt > this.#lastSeenAt - SLACK_S;
  }

  #show(state) {
    this.shown = nodeOf(state);
    this.#others.delete(this.shown.id);
    remember("node", JSON.stringify(this.shown));
    setShownNode(this.#keyOf(this.shown));
    return state;
  }

  async #describeInBackground() {
    if (this.#isDescribing) return;
    this.#isDescribing = true;
    for (const [id, at] of seenNodes) if (performance.now() - at > FORGET_MS) this.#forget(id);
    await this.#describe([...seenNodes.keys()]);
    this.#isDescribing = false;
    setShownNode(this.#keyOf(this.shown));
  }

  async #describe(ids) {
    for (const id of ids.filter((one) => one !== this.shown?.id && !this.#others.has(one))) {
      try {
        const state = await get("state", { node: id, mayPrompt: false });
        if (id !== this.shown?.id) this.#others.set(id, nodeOf(state));
      } catch (error) {
        if (!(error instanceof ApiError)) throw error;
        if (error.status === 401) this.#others.set(id, { id, name: null, startedAt: null });
        else seenNodes.delete(id);
      }
    }
  }

  #forget(id) {
    this.#others.delete(id);
    seenNodes.delete(id);
  }

  #isShared(name) {
    return [this.shown, ...this.others].filter((node) => node?.name === name).length > 1;
  }

  // A name outlives a restart, and an id does not.
  #keyOf({ id, name }) {
    return name === null || this.#isShared(name) ? id : name;
  }
}

const nodeOf = (state) => ({ id: state.node.id, name: state.node.name, startedAt: startOf(state) });
