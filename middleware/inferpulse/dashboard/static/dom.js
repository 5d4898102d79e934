// Every string reaches the page through these, as a text node.

export const byId = (id) => document.getElementById(id);

export function el(tag, className = "", ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.filter((child) => child != null));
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
  update(parent, items.map(build));
}

// Makes the children of `parent` equal to `nodes` by changing only what differs, so that focus, a
// selection and a click that has begun all survive. The nodes must have no listeners.
export function update(parent, nodes) {
  const wanted = nodes.filter((node) => node != null);
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
  wanted.forEach((node, position) => {
    const old = parent.childNodes[position];
    if (!old) parent.append(node);
    else if (old.nodeName !== node.nodeName) old.replaceWith(node);
    else if (old.nodeType === Node.TEXT_NODE) setText(old, node.data);
    else if (!old.isEqualNode(node)) {
      copyAttributes(node, old);
      update(old, [...node.childNodes]);
    }
  });
}

function copyAttributes(from, to) {
  for (const name of to.getAttributeNames()) if (!from.hasAttribute(name)) to.removeAttribute(name);
  for (const { name, value } of from.attributes) {
    // The page's policy forbids setting a style as an attribute.
    if (name === "style") to.style.cssText = value;
    else if (to.getAttribute(name) !== value) to.setAttribute(name, value);
  }
}

// Each choice is [value, label].
export function setOptions(menu, choices, chosen) {
  const key = JSON.stringify([choices, chosen]);
  if (drawnFrom.get(menu) === key) return;
  drawnFrom.set(menu, key);
  update(
    menu,
    choices.map(([value, label]) => new Option(label, value)),
  );
  menu.value = chosen;
}

export const percentWidth = (share) => `${(share * 100).toFixed(2)}%`;
