// Every string reaches the page through these, as a text node.

export const byId = (id) => document.getElementById(id);

export function el(tag, className = "", ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.filter((child) => child != null));
  return node;
}

export function button(className, onClick, ...children) {
  const node = el("button", className, ...children);
  node.addEventListener("click", onClick);
  return node;
}

// Rewriting equal text would drop the reader's selection, and make a screen reader repeat it.
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export function setMessage(node, text) {
  setText(node, text ?? "");
  node.hidden = !text;
}

// Leaves alone the children that stay, so that they keep focus.
export function setChildren(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const child of children) {
    if (child === next) next = next.nextElementSibling;
    else parent.insertBefore(child, next);
  }
}

const drawnFrom = new WeakMap();

// Rebuilds a list only when its plain data has changed.
export function setList(parent, items, build) {
  const key = JSON.stringify(items);
  if (drawnFrom.get(parent) === key) return;
  drawnFrom.set(parent, key);
  parent.replaceChildren(...items.map(build));
}

export const percentWidth = (share) => `${(share * 100).toFixed(2)}%`;
