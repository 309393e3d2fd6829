"use strict";

// Builds elements, and updates the page in place, so that selected text and the focus survive.

const byId = (id) => document.getElementById(id);

// Everything from the server enters the page as text, never as markup.
function element(tag, content = [], properties = {}) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...[content].flat());
  return made;
}

// An element with nothing to show is hidden.
function show(id, content) {
  patchChildren(byId(id), element("div", content || []));
  byId(id).hidden = !byId(id).hasChildNodes();
}

function patchChildren(parent, wanted) {
  const [olds, news] = [[...parent.childNodes], [...wanted.childNodes]];
  news.forEach((node, at) => olds[at] ? patch(olds[at], node) : parent.append(node));
  for (const node of olds.slice(news.length)) node.remove();
}

function patch(node, wanted) {
  if (node.isEqualNode(wanted)) return;
  if (node.nodeName !== wanted.nodeName) return node.replaceWith(wanted);
  if (node instanceof Text) return patchWords(node, wanted.data);
  for (const name of node.getAttributeNames()) {
    if (!wanted.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) node.setAttribute(name, value);
  patchChildren(node, wanted);
}

// A new word goes in before the old one goes out, so a selection of the old one passes to it.
function patchWords(node, text) {
  const olds = node.data.split(/( )/);
  let at = 0;
  text.split(/( )/).forEach((word, index) => {
    if (word !== olds[index]) {
      node.insertData(at, word);
      node.deleteData(at + word.length, olds[index]?.length ?? 0);
    }
    at += word.length;
  });
  node.deleteData(at, node.length - at);
}
