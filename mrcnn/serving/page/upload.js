// Taking a photo from the user, sending it to the server, and saying what came of it.

const GATEWAY_ERRORS = [502, 503, 504];  // A proxy gives one of these in place of a server that has stopped.
const NO_SERVER = "The server does not answer. Start it again or check your connection, then choose the photo again.";
let upload = new AbortController();

function showError(message) {
  element("error").textContent = message;
  element("error").hidden = !message;
  element("error").scrollIntoView({block: "nearest"});
}

// A browser gives the same error for a file that it cannot read as for a server that it cannot reach.
// The file is therefore tried before it is sent.
async function checkFile(file) {
  const reader = file.stream().getReader();
  const {done} = await reader.read().catch(() => {
    throw new Error(`${file.name} cannot be read. It may be a folder, or have been moved. Choose one photo.`);
  });
  reader.cancel();
  if (done) throw new Error(`${file.name} is empty. Copy or download it again, or choose another photo.`);
}

async function answerFor(file, signal) {
  await checkFile(file);
  let response, answer;
  try {
    response = await fetch("detect?preview=true", {method: "POST", body: file, signal});
    answer = response.headers.get("Content-Type")?.includes("json") ? await response.json() : {};
  } catch {
    const isUp = await fetch("health", {signal}).then(({ok}) => ok, () => false);
    throw new Error(isUp ? "The connection broke before the answer came. Choose the photo again." : NO_SERVER);
  }
  if (answer.objects) return answer;
  if (answer.detail) throw new Error(`${file.name}: ${answer.detail}`);
  if (GATEWAY_ERRORS.includes(response.status)) throw new Error(NO_SERVER);
  throw new Error(`${file.name}: The server answered with status ${response.status}, and gave no reason.`);
}

function summary({objects, width, height, capped, warning}, name) {
  return [
    `${objects.length} object${objects.length === 1 ? "" : "s"} in ${name}, ${width} × ${height} pixels.`,
    capped && "A limit that you set was reached, so there may be more.",
    warning,
  ].filter(Boolean).join(" ");
}

async function detect(file) {
  upload.abort();
  const {signal} = upload = new AbortController();
  showError("");
  element("result").hidden = true;
  element("status").textContent = `Looking at ${file.name}…`;
  try {
    const answer = await answerFor(file, signal);
    element("status").textContent = summary(answer, file.name);
    showResult(answer);
  } catch (error) {
    if (signal.aborted) return;
    element("status").textContent = "";
    showError(error.message);
  }
}

// Anything but one file leaves the result, and an upload that is under way, as they are.
function takeDrop(files) {
  if (files.length === 1) detect(files[0]);
  else if (files.length) showError(`Drop one photo at a time. These are ${files.length} files.`);
  else showError("That is a link or text. Save the photo, and drop its file here.");
}

element("file").onchange = ({target}) => {
  if (target.files.length) detect(target.files[0]);
  target.value = "";  // This lets the same file be chosen again.
};
for (const kind of ["dragover", "dragleave", "drop"]) {
  addEventListener(kind, event => {
    event.preventDefault();  // The browser would leave the page to open what is dropped.
    document.body.classList.toggle("dragging", kind === "dragover" && event.dataTransfer.types.includes("Files"));
    if (kind === "drop") takeDrop(event.dataTransfer.files);
  });
}
