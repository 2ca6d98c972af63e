// Reads the files that go with a message. What a file is follows from its bytes, not its name.

import { bytes, element } from "./dom.js";

const MAX_TEXT_BYTES = 4e6;
/** A larger image is sent as a smaller JPEG, since it goes to the server again with every turn. */
const MAX_IMAGE_BYTES = 4e6;
const MAX_IMAGE_SIDE = 2560;
/** The formats that the server decodes. */
const SIGNATURES = { png: /^.PNG/s, jpeg: /^ÿØÿ/, gif: /^GIF8[79]a/, webp: /^RIFF.{4}WEBP/s };

export function attachmentView({ name, url }) {
  return url
    ? element("img", { src: url, alt: name })
    : element("span", { className: "file" }, [name]);
}

function dataUrl(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(blob);
  });
}

function asJpeg(picture) {
  const scale = Math.min(1, MAX_IMAGE_SIDE / Math.max(picture.width, picture.height));
  const [width, height] = [picture.width, picture.height].map((side) => Math.ceil(side * scale));
  const canvas = element("canvas", { width, height });
  const pen = Object.assign(canvas.getContext("2d"), { fillStyle: "white" });
  pen.imageSmoothingQuality = "high";
  pen.fillRect(0, 0, width, height);
  pen.drawImage(picture, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.92);
}

/** UTF-8, or UTF-16 behind a byte order mark, as `kiln run --file` reads it. */
async function readText(file, head) {
  if (file.size > MAX_TEXT_BYTES) {
    throw new Error(`it is no image, and a text file may have ${bytes(MAX_TEXT_BYTES)} at most`);
  }
  const encoding = { ÿþ: "utf-16le", þÿ: "utf-16be" }[head.slice(0, 2)] ?? "utf-8";
  const text = new TextDecoder(encoding).decode(await file.arrayBuffer());
  if (text.includes("\0") || text.includes("\ufffd")) {
    throw new Error("it is neither an image nor UTF-8 text");
  }
  if (!text.trim()) throw new Error("it is empty");
  return text.replaceAll("\r\n", "\n").trimEnd();
}

export async function readAttachment(file, model) {
  const head = String.fromCharCode(...new Uint8Array(await file.slice(0, 12).arrayBuffer()));
  if (head.startsWith("%PDF-")) throw new Error("PDF is not supported; attach its text");
  const picture =
    file.type !== "image/svg+xml" && (await createImageBitmap(file).catch(() => null));
  if (!picture) {
    if (/^image\/(?!svg)/.test(file.type))
      throw new Error("it is no image that this browser can read");
    return { name: file.name, text: await readText(file, head) };
  }
  if (!model?.kiln.takes_images) throw new Error("this model takes no images");
  const format = Object.keys(SIGNATURES).find((name) => SIGNATURES[name].test(head));
  const isSentAsIs = format && file.size <= MAX_IMAGE_BYTES;
  const url = isSentAsIs
    ? await dataUrl(file.slice(0, file.size, `image/${format}`))
    : asJpeg(picture);
  return { name: file.name, url };
}
