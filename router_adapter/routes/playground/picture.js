// Reads a file as a picture or a video that the server can take.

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
// Tried after the pictures, since HEIC and AVIF files begin as MP4 does.
const VIDEO_SIGNATURES = {
  "video/mp4": /^.{4}(ftyp|moov|mdat|wide|free)/s,
  "video/webm": /^\x1aE\xdf\xa3/,
};
const VIDEO_FORMATS = ["MP4", "MOV", "WebM"];
const SPARE_BYTES = 1000;  // of a request, for a short question and the settings

export function formatBytes(bytes) {
  const [unit, size] = bytes < 1e6 ? ["kB", 1e3] : bytes < 1e9 ? ["MB", 1e6] : ["GB", 1e9];
  return `${(bytes / size).toFixed(1)} ${unit}`;
}

// Returns { uri, isVideo, blob }, or throws the reason against it. `info` is the server's.
export async function readMedium(file, info) {
  const unreadable = new Error(`“${file.name}” could not be read.`);
  const head = await file.slice(0, 32).arrayBuffer().catch(() => {
    throw unreadable;
  });
  const start = String.fromCharCode(...new Uint8Array(head));
  const type = mediaType(file.name, start, info.takes_videos);
  const isVideo = type.startsWith("video/");
  const most = Math.max(0, info.payload_limit - SPARE_BYTES) * 3 / 4;  // base64 makes four bytes of three
  if (file.size > most) {
    throw new Error(
      `“${file.name}” is too large: it has ${formatBytes(file.size)}, and this server takes ` +
      `${isVideo ? "videos" : "pictures"} of up to ${formatBytes(most)} (--payload-limit).`,
    );
  }
  const blob = new Blob([file], { type });
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve({ uri: reader.result, isVideo, blob });
    reader.onerror = () => reject(unreadable);
    reader.readAsDataURL(blob);
  });
}

function mediaType(name, start, takesVideos) {
  const matching = (signatures) => Object.keys(signatures).find((each) => signatures[each].test(start));
  const picture = matching(SIGNATURES), video = matching(VIDEO_SIGNATURES);
  if (picture) return `image/${picture.toLowerCase()}`;
  if (video && takesVideos) return video;
  if (video) throw new Error(`“${name}” is a video, and this model takes none. Choose a picture.`);
  const formats = [...Object.keys(SIGNATURES), ...(takesVideos ? VIDEO_FORMATS : [])];
  const known = new Intl.ListFormat("en-GB", { type: "disjunction" }).format(formats);
  const kind = takesVideos ? "picture or video" : "picture";
  throw new Error(`“${name}” is not a ${kind} that the server reads. Choose a ${known} file.`);
}
