const byId = (id) => document.getElementById(id);
const questions = [...byId("strip").children];
const classes = [...byId("classes").children];
const names = classes.map((button) => button.lastElementChild.textContent);
const search = byId("search");
const storageKey = `fdg-progress-${document.body.dataset.identity}`;
const CANNOT_TELL = -1;

// The whole state is the list of [question, class] in the order of answering, so undo only has to drop the last.
let steps = [];
let changes = 0;
let current = 0; // One past the last question stands for the closing message.
let typed = ""; // the first digits of a class's number
let unsaved = false;

const answers = () => new Map(steps);
const nameOf = (answer) => (answer === CANNOT_TELL ? "cannot tell" : names[answer]);
const say = (message) => (byId("status").textContent = message);

// The progress is kept twice: in the storage, for other tabs and other days, and in this tab's history, because a
// reload in Chromium now and then loses what was stored just before. The newer one counts.
function restore() {
  const records = [history.state?.[storageKey]];
  try {
    records.push(JSON.parse(localStorage.getItem(storageKey)));
  } catch {
    byId("no-storage").hidden = false;
  }
  const [newest] = records.filter(Boolean).sort((a, b) => b.changes - a.changes);
  ({ steps, changes } = newest ?? { steps, changes });
  show(nextOpen(0));
}

function remember() {
  const record = { steps, changes: ++changes };
  unsaved = true;
  try {
    localStorage.setItem(storageKey, JSON.stringify(record));
  } catch {
    byId("no-storage").hidden = false;
  }
  history.replaceState({ [storageKey]: record }, "");
}

function nextOpen(from) {
  const given = answers();
  const open = [...questions.keys()].filter((index) => !given.has(index));
  return open.find((index) => index >= from) ?? open[0] ?? questions.length;
}

function show(index) {
  const given = answers();
  const last = questions.length - (given.size < questions.length ? 1 : 0);
  current = Math.max(0, Math.min(index, last));
  const question = questions[current];
  const facts = question?.dataset ?? {};

  byId("stage").hidden = !question;
  byId("end").hidden = Boolean(question);
  byId("progress").value = given.size;
  byId("count").textContent = `${given.size} of ${questions.length} done`;
  byId("undo").disabled = steps.length === 0;
  byId("previous").disabled = current === 0;
  byId("next").disabled = current === last;
  for (const [answer, button] of [...classes.entries(), [CANNOT_TELL, byId("cannot-tell")]]) {
    button.disabled = !question;
    button.setAttribute("aria-pressed", given.get(current) === answer);
    button.classList.toggle("suggested", facts.suggested === String(answer));
  }
  for (const [other, button] of questions.entries()) {
    const caption = given.has(other) ? nameOf(given.get(other)) : "";
    if (button.lastElementChild.textContent !== caption) button.lastElementChild.textContent = caption;
    button.classList.toggle("answered", given.has(other));
    button.setAttribute("aria-current", other === current);
  }
  if (byId("keep")) {
    const suggestion = facts.suggested ? ` Suggested: ${names[facts.suggested]}.` : "";
    byId("keep").hidden = !question;
    byId("given").textContent = names[facts.given];
    byId("reason").textContent = question ? facts.reason.replace(/^./, (c) => c.toUpperCase()).replace(/\.?$/, ".") + suggestion : "";
  }
  if (question) {
    byId("picture").src = question.firstElementChild.src;
    byId("picture").classList.remove("zoomed");
    byId("place").textContent = `Image ${current + 1}`;
    byId("path").textContent = byId("path").title = facts.before;
    question.scrollIntoView({ block: "nearest", inline: "center" });
  }
  clearTyping();
}

function answer(choice) {
  if (current === questions.length) return;
  steps.push([current, choice]);
  remember();
  say(`You said "${nameOf(choice)}" for image ${current + 1}.`);
  show(nextOpen(current + 1));
}

function keep() {
  if (questions[current]?.dataset.given) answer(Number(questions[current].dataset.given));
}

function undo() {
  if (steps.length === 0) return;
  const [index, choice] = steps.pop();
  remember();
  say(`Took back "${nameOf(choice)}" for image ${index + 1}.`);
  show(index);
}

function save() {
  const given = answers();
  const rows = questions.map(({ dataset }, index) => {
    const label = table.labels[given.get(index) ?? dataset.given] ?? table.noLabel;
    return `${dataset.before},${label}${dataset.after}\n`;
  });
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([table.header, ...rows, table.others], { type: "text/csv" }));
  link.download = table.name;
  link.click();
  unsaved = false;
  say(`${table.name} goes to your downloads folder.`);
}

// Shows the classes that fit what was typed, and gives the best of them: "pen" must not choose "open" or "pencil".
function narrow() {
  const plain = (text) => text.toLowerCase().replace(/[\s_-]+/g, " ");
  const wanted = plain(search.value);
  const fitting = [...names.keys()].filter((n) => plain(names[n]).includes(wanted) && classes[n].dataset.key.startsWith(typed));
  const best = !wanted ? undefined
    : fitting.find((n) => plain(names[n]) === wanted) ?? fitting.find((n) => plain(names[n]).startsWith(wanted)) ?? fitting[0];
  for (const [n, button] of classes.entries()) {
    button.hidden = !fitting.includes(n);
    button.classList.toggle("first-match", n === best);
  }
  return best;
}

function clearTyping() {
  typed = search.value = "";
  search.blur();
  narrow();
}

function typeDigit(digit) {
  typed += digit;
  const choice = classes.findIndex((button) => button.dataset.key === typed);
  if (choice >= 0) return answer(choice);
  if (typed.length < classes[0].dataset.key.length) return narrow();
  say(`No class has the number ${typed}.`);
  clearTyping();
}

function actionFor({ key, ctrlKey, metaKey, altKey, target }) {
  if (ctrlKey || metaKey) return { s: save, z: undo }[key.toLowerCase()];
  if (altKey) return undefined;
  if (key === "Escape") return clearTyping;
  if (search.value) return key === "Enter" && narrow() !== undefined ? () => answer(narrow()) : undefined;
  if (/^\d$/.test(key)) return () => typeDigit(key);
  return {
    "?": () => answer(CANNOT_TELL),
    ArrowLeft: () => show(current - 1),
    ArrowRight: () => show(current + 1),
    Backspace: typed ? clearTyping : target === search ? undefined : undo,
    Enter: target instanceof HTMLButtonElement || typed ? undefined : keep,
  }[key];
}

function onKey(event) {
  const action = actionFor(event);
  if (action) {
    event.preventDefault();
    // A key that is held down would answer for images that nobody has seen.
    if (!event.repeat || event.key.startsWith("Arrow")) action();
  } else if (/^\p{L}$/u.test(event.key) && !event.ctrlKey && !event.metaKey) {
    typed = "";
    search.focus();
  }
}

function onClick(button, action) {
  button?.addEventListener("click", (event) => {
    if (event.detail > 0) button.blur(); // Else Enter or the space bar would press it again.
    action(event);
  });
}

// The second click of a double click would answer for the next image.
const once = (action) => (event) => event.detail < 2 && action();
classes.forEach((button, choice) => onClick(button, once(() => answer(choice))));
questions.forEach((button, index) => onClick(button, () => show(index)));
onClick(byId("cannot-tell"), once(() => answer(CANNOT_TELL)));
onClick(byId("keep"), once(keep));
onClick(byId("undo"), undo);
onClick(byId("previous"), () => show(current - 1));
onClick(byId("next"), () => show(current + 1));
onClick(byId("save"), save);
onClick(byId("save-at-end"), save);
onClick(byId("picture"), ({ target, offsetX, offsetY }) => {
  const [x, y] = [offsetX / target.clientWidth, offsetY / target.clientHeight];
  const frame = byId("frame");
  target.classList.toggle("zoomed");
  frame.scrollTo(x * (frame.scrollWidth - frame.clientWidth), y * (frame.scrollHeight - frame.clientHeight));
});
search.addEventListener("input", narrow);
// The same page in another tab.
window.addEventListener("storage", ({ key }) => key === storageKey && restore());
window.addEventListener("beforeunload", (event) => unsaved && !byId("no-storage").hidden && event.preventDefault());
// Chromium silently gives an empty storage that keeps nothing to a page which asks before the browser's own process
// has taken note of it. Any answer from that process shows that it has.
Promise.allSettled([navigator.locks?.query()]).then(() => {
  restore();
  document.addEventListener("keydown", onKey);
});
