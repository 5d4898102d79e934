// Where the focus goes as the details open and close. What was opened last closes first, and the
// focus returns to whatever opened it.

import { go, view } from "./address.js";
import { byId, setMessage } from "./dom.js";
import { NOTHING_OPEN, toIncident } from "./links.js";

export class PanelFocus {
  // What opened the panel, and the list that it was in, since a live list may drop it.
  #openers = [];
  // The views that led here inside the panel, each with the link that was followed from it.
  #trail = [];
  #shown = NOTHING_OPEN;
  #linkToFocus = null;

  constructor() {
    byId("close-details").addEventListener("click", () => go(NOTHING_OPEN));
    byId("details-back").addEventListener("click", () => this.closeLast());
  }

  closeLast() {
    const last = this.#trail.pop();
    go(last?.view ?? NOTHING_OPEN, { cause: { returnsTo: last } });
  }

  // A request that was found by another of its ids gets a link that cannot come to mean another.
  rename(id) {
    this.#shown = { ...this.#shown, request: id };
    go({ request: id }, { replace: true, cause: { isRename: true } });
  }

  // Call it while the panel still has its old content.
  onOpen({ opener, keepsFocus, returnsTo }) {
    const panel = byId("details");
    const { request, incident } = view;
    if (panel.contains(opener ?? null))
      this.#trail.push({ view: this.#shown, link: opener.dataset.to });
    else if (!returnsTo) {
      const link = JSON.stringify({ incident, request });
      this.#trail = request && incident ? [{ view: toIncident(incident), link }] : [];
      if (opener) this.#openers = [opener, opener.closest("[tabindex]")];
    }
    const { activeElement, body } = document;
    const hadFocus = panel.contains(activeElement) || activeElement === body;
    const wasOpen = this.#isOpen;
    this.#shown = { request, incident };
    this.#linkToFocus = returnsTo?.link;
    const last = this.#trail.at(-1)?.view;
    setMessage(
      byId("details-back"),
      last && `← Back to the ${last.request ? "request before" : "incident"}`,
    );
    if (this.#isOpen) {
      if (!keepsFocus) byId("details-body").focus({ preventScroll: true });
      panel.scrollIntoView({ block: "nearest" });
    } else if (wasOpen && hadFocus) {
      const canFocus = (node) => node?.offsetParent && node.matches("a, button, input, [tabindex]");
      [...this.#openers, byId("rows")].find(canFocus)?.focus();
    }
  }

  // The panel has its content.
  onShown() {
    byId("details").scrollIntoView({ block: "nearest" });
    const links = [...byId("details-body").querySelectorAll(":is(a, button)[data-to]")];
    if (document.activeElement === byId("details-body"))
      links.find((link) => link.dataset.to === this.#linkToFocus)?.focus();
  }

  get #isOpen() {
    return Boolean(this.#shown.request || this.#shown.incident);
  }
}
