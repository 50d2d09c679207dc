// Reads a file as a picture that the server can take.

// By their first bytes: a name can mislead, and a browser cannot decode all that the server can.
const SIGNATURES = {
  JPEG: /^\xff\xd8\xff/,
  PNG: /^\x89PNG/,
  WebP: /^RIFF.{4}WEBP/s,
  GIF: /^GIF8[79]a/,
  BMP: /^BM.{12}[\x0c-\x7c]\0\0\0/s,
  TIFF: /^(II[*+]\0|MM\0[*+])/,
  AVIF: /^.{4}ftyp.*avi[fs]/s,
  HEIC: /^.{4}ftyp(he[iv][cxms]|m[is]f1)/s,
};
const SPARE_BYTES = 1000;  // of a request, for a short question and the settings

export function formatBytes(bytes) {
  const [unit, size] = bytes < 1e6 ? ["kB", 1e3] : ["MB", 1e6];
  return `${(bytes / size).toFixed(1)} ${unit}`;
}

// Returns a data URI, or throws the reason against it.
export async function readPicture(file, payloadLimit) {
  const unreadable = new Error(`“${file.name}” could not be read.`);
  const head = await file.slice(0, 32).arrayBuffer().catch(() => {
    throw unreadable;
  });
  const start = String.fromCharCode(...new Uint8Array(head));
  const formats = Object.keys(SIGNATURES);
  const format = formats.find((each) => SIGNATURES[each].test(start));
  if (!format) {
    const known = new Intl.ListFormat("en-GB", { type: "disjunction" }).format(formats);
    throw new Error(`“${file.name}” is not a picture that the server reads. Choose a ${known} file.`);
  }
  const most = Math.max(0, payloadLimit - SPARE_BYTES) * 3 / 4;  // base64 makes four bytes of three
  if (file.size > most) {
    throw new Error(
      `“${file.name}” is too large: it has ${formatBytes(file.size)}, and this server takes ` +
      `pictures of up to ${formatBytes(most)} (--payload-limit).`,
    );
  }
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(unreadable);
    reader.readAsDataURL(new Blob([file], { type: `image/${format.toLowerCase()}` }));
  });
}
