// Bring an element up to date with new HTML. Nodes that stay are kept, and with them the
// scroll position, the focus, a selection and a click that is under way.

export function patch(element, html) {
  const template = document.createElement("template");
  template.innerHTML = html;
  patchChildren(element, template.content);
}

function patchChildren(old, fresh) {
  const [have, want] = [[...old.childNodes], [...fresh.childNodes]];
  want.forEach((node, index) => (have[index] ? patchNode(have[index], node) : old.append(node)));
  have.slice(want.length).forEach((node) => node.remove());
}

function patchNode(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (!old.attributes || old.nodeName !== fresh.nodeName || old.dataset.key !== fresh.dataset.key) {
    return old.replaceWith(fresh);
  }
  for (const { name } of [...old.attributes]) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) old.setAttribute(name, value);
  patchChildren(old, fresh);
}
