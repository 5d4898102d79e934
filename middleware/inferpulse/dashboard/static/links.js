// Links within the page, and ids that can be copied. They carry data and no listeners, so a panel
// can be redrawn in place.

import { addressOf, go } from "./address.js";
import { byId, el, setText } from "./dom.js";

const COPIED_MS = 1500;
export const NOTHING_OPEN = { request: "", incident: "" };

export const toRequest = (id) => ({ ...NOTHING_OPEN, request: id });
export const toIncident = (id) => ({ ...NOTHING_OPEN, incident: id });

// `changes` are to the view in the page's address.
export function link(changes, className, ...children) {
  const node = leadingTo(changes, el("a", className, ...children));
  node.href = addressOf(changes);
  return node;
}

export function leadingTo(changes, node) {
  node.dataset.to = JSON.stringify(changes);
  return node;
}

export const requestLink = (id) => link(toRequest(id), "mono id", id);
export const tenantLink = (tenant) => link({ tenant }, "", tenant);

export function copyButton(text, what) {
  const node = el("button", "copy");
  node.dataset.copy = text;
  node.title = `Copy ${what}`;
  node.setAttribute("aria-label", node.title);
  return node;
}

export const copyable = (id, what) =>
  el("span", "", el("span", "mono whole", id), copyButton(id, what));

export async function copy(text, button) {
  const isCopied = await writeToClipboard(text);
  setText(byId("copied"), isCopied ? `Copied ${text}` : "The browser did not let the page copy.");
  byId("copied").classList.add("shown");
  setTimeout(() => byId("copied").classList.remove("shown"), COPIED_MS);
  button.focus({ preventScroll: true });
}

// Over plain HTTP, only the old way exists.
async function writeToClipboard(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    const field = document.body.appendChild(el("textarea", "unseen", text));
    field.select();
    const isCopied = document.execCommand("copy");
    field.remove();
    return isCopied;
  }
}

addEventListener("click", (event) => {
  const node = event.target.closest("[data-to], [data-copy]");
  if (!node) return;
  if ("copy" in node.dataset) return copy(node.dataset.copy, node);
  const changes = JSON.parse(node.dataset.to);
  if (node.href && (event.ctrlKey || event.metaKey || event.shiftKey)) {
    node.href = addressOf(changes);
    return;
  }
  event.preventDefault();
  go(changes, { cause: { opener: node } });
});
