"""Find near-duplicates: images that were re-encoded, resized, mirrored, rotated, cropped or recoloured.

Candidate search: SIFT descriptors are invariant to rotation, scaling, cropping and colour changes. They are made
invariant to mirroring too, and hashed to 128-bit codes. Sorting the codes finds similar ones in O(N log N) time.

Verification: each candidate pair is aligned, and its fine detail is compared everywhere. Distinct parts on a production
line align too, but differ in texture or in one small region, and either difference rejects the pair. A transform is a
3×3 affine map from the first image to the second, in coordinates from -1 to 1.
"""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import batched, product

import numpy as np
from PIL import Image
from scipy.cluster.hierarchy import DisjointSet

from stillhouse.environment import override_environment_variable
from stillhouse.progress import track_progress

# Importing OpenCV edits this variable, and `init` runs in users' own processes.
with override_environment_variable("LD_LIBRARY_PATH", os.environ.get("LD_LIBRARY_PATH", "")):
    import cv2

# Signatures
DETECTION_SIDE = 64
THUMBNAIL_SIDE = 32
LAYOUT_SIDE = 12
KEYPOINT_COUNT = 32
LAYOUT_COUNT = 4
CODE_BYTES = 16
CROP_MARGIN = 0.05  # of each side, in the second view of the layout
SIGNATURE = np.dtype(
    [
        ("code_count", np.int32),
        # The layout's codes, which serve images with few keypoints, and then the keypoints'.
        ("codes", np.uint8, (LAYOUT_COUNT + KEYPOINT_COUNT, CODE_BYTES)),
        ("positions", np.float32, (KEYPOINT_COUNT, 2)),  # from -1 to 1
        ("thumbnail", np.uint8, (THUMBNAIL_SIDE, THUMBNAIL_SIDE)),
    ]
)
# A descriptor is 4×4 cells of 8 orientations. Mirroring the image reverses the rows and the orientations.
MIRRORED_ORDER = np.arange(128).reshape(4, 4, 8)[::-1, :, -np.arange(8)].ravel()
# RandomState's numbers are the same in every release of NumPy.
PROJECTION = np.linalg.qr(np.random.RandomState(0).standard_normal((128, 128)))[0].astype(np.float32)
CHIRALITY = PROJECTION[:, 0] - PROJECTION[MIRRORED_ORDER, 0]
# Orientations are relative to the dominant one, so the first bin is the largest in nearly every descriptor.
MEAN_ORIENTATIONS = np.tile(np.array([0.135, 0.07, 0.05, 0.05, 0.065, 0.05, 0.05, 0.07], np.float32), 16)

# Candidate search
SORTED_NEIGHBORS = 2
MAX_HAMMING_DISTANCE = 20
MIN_CODE_MATCHES = 2  # for each pair
MAX_CANDIDATES = 6  # pairs for each image

# Verification
PAIR_BATCH_SIZE = 64  # pairs that are verified concurrently
MAX_MATCH_DISTANCE = 36
MIN_INLIERS = 4
INLIER_DISTANCE = 0.06
MIN_OVERLAP = 0.55  # the intersection as a fraction of each image
MIN_CONTAINMENT = 0.8  # the intersection as a fraction of at least one image
MIN_THUMBNAIL_CORRELATION = 0.8
MAX_THUMBNAIL_DIFFERENCE = 0.7
MIN_TEXTURE_CORRELATION = 0.5
MAX_LOCAL_DIFFERENCE = 0.15
DETAIL_FLOOR = 0.4  # this and the next three are in levels of 255
NOISE_FLOOR = 3.0
MIN_RECOLORING = 5.0
MIN_HUE_CHANGE = 10.0
COLOR_PENALTY = 1.0
COARSE_SIDE = 96
MAX_SIDE = 512
LUMA = np.array([0.299, 0.587, 0.114], np.float32)
ORIENTATIONS = [np.diag([x, y, 1.0])[order] for order, x, y in product(([0, 1, 2], [1, 0, 2]), (1, -1), (1, -1))]
SCALINGS = [np.diag([scale, scale, 1]) for scale in (1, 1 - 2 * CROP_MARGIN, 1 / (1 - 2 * CROP_MARGIN))]


def find_near_duplicates(
    signatures: np.ndarray, rows: np.ndarray, read_image: Callable[[int], Image.Image]
) -> np.ndarray:
    """Return (pair_count, 2) row indices: enough near-duplicate pairs to connect each set of near-duplicates.

    Args:
        signatures: (row_count,) SIGNATURE records.
        rows: The indices of the signatures to compare.
        read_image: Decodes the image of a row. It is called only for pairs whose thumbnails align.
    """

    def verify_pair(pair: list[int]) -> bool:
        first, second = rows[pair]
        transform = align_signatures(signatures[first], signatures[second])
        return transform is not None and is_near_duplicate(read_image(first), read_image(second), transform)

    candidates = propose_pairs(signatures["codes"][rows], signatures["code_count"][rows])
    groups = DisjointSet()
    confirmed_pairs = []
    checked_count = 0
    with (
        ThreadPoolExecutor(os.process_cpu_count()) as executor,
        track_progress("finding near-duplicates", len(rows)) as advance,
    ):
        for batch in batched(map(np.ndarray.tolist, candidates), PAIR_BATCH_SIZE, strict=False):
            pairs = [[a, b] for a, b in batch if not (a in groups and b in groups and groups.connected(a, b))]
            for (first, second), is_duplicate in zip(pairs, executor.map(verify_pair, pairs), strict=True):
                if is_duplicate:
                    groups.add(first)
                    groups.add(second)
                    groups.merge(first, second)
                    confirmed_pairs.append((first, second))
            last_index = batch[-1][0]
            advance(last_index - checked_count)
            checked_count = last_index
    return rows[np.array(confirmed_pairs, np.int64).reshape(-1, 2)]


def compute_signature(image: Image.Image) -> np.ndarray:
    """Return one SIGNATURE record. `image` is resized to a square, which makes it invariant to the aspect ratio."""
    square = image.resize((2 * DETECTION_SIDE,) * 2, Image.Resampling.BICUBIC, reducing_gap=3).convert("F").reduce(2)
    gray = cv2.normalize(np.asarray(square), np.empty(0), 0, 255, cv2.NORM_MINMAX, cv2.CV_8U)
    detector = cv2.SIFT.create(KEYPOINT_COUNT, contrastThreshold=0.005, edgeThreshold=20, sigma=1.3)
    keypoints, descriptors = detector.detectAndCompute(gray, None)

    count = min(len(keypoints), KEYPOINT_COUNT)
    signature = np.zeros((), SIGNATURE)
    signature["thumbnail"] = np.asarray(square.reduce(2)).round().clip(0, 255)
    signature["code_count"] = LAYOUT_COUNT + count
    signature["codes"][:LAYOUT_COUNT] = [*hash_layout(square, 0), *hash_layout(square, CROP_MARGIN)]
    if count:
        centers = np.array([keypoint.pt for keypoint in keypoints[:count]]) + 0.25  # measured from the image's edge
        signature["positions"][:count] = 2 * centers / DETECTION_SIDE - 1
        signature["codes"][LAYOUT_COUNT : LAYOUT_COUNT + count] = hash_descriptors(descriptors[:count])
    return signature


def hash_descriptors(descriptors: np.ndarray) -> np.ndarray:
    """Hash (keypoint_count, 128) SIFT descriptors to (keypoint_count, CODE_BYTES) signs of random projections."""
    roots = np.sqrt(descriptors / descriptors.sum(1, keepdims=True).clip(min=1))
    canonical = np.where((roots @ CHIRALITY > 0)[:, None], roots, roots[:, MIRRORED_ORDER])
    return np.packbits((canonical - MEAN_ORIENTATIONS) @ PROJECTION > 0, axis=1)


def hash_layout(square: Image.Image, margin: float) -> np.ndarray:
    """Return two codes of the image's mixed derivatives, each in the orientation that maximises one projection."""
    box = (margin * square.width,) * 2 + ((1 - margin) * square.width,) * 2
    cells = np.asarray(square.resize((LAYOUT_SIDE, LAYOUT_SIDE), Image.Resampling.BILINEAR, box))
    orientations = np.stack(
        [np.rot90(grid, rotation_count) for grid in (cells, cells.T) for rotation_count in range(4)]
    )
    corners = np.diff(np.diff(orientations, axis=1), axis=2).reshape(8, -1)
    projected = np.tanh(3 * corners / max(corners.std(), 0.01)) @ PROJECTION[: corners.shape[1]]
    return np.packbits(projected[projected[:, :2].argmax(0)] > 0, axis=1)


def propose_pairs(codes: np.ndarray, code_counts: np.ndarray) -> np.ndarray:
    """Return (pair_count, 2) images with similar codes, the lower index first. The arguments are SIGNATURE fields."""
    image_count = len(codes)
    valid_codes = codes[np.arange(codes.shape[1]) < code_counts[:, None]]
    image_indices = np.repeat(np.arange(image_count, dtype=np.int32), code_counts)
    first, second = image_indices[find_similar_codes(valid_codes)].T.astype(np.int64)
    pair_keys, match_counts = np.unique((first * image_count + second)[first != second], return_counts=True)
    is_candidate = match_counts >= MIN_CODE_MATCHES
    pairs = np.stack(np.divmod(pair_keys[is_candidate], image_count), axis=1)
    match_counts = match_counts[is_candidate]

    # Each image keeps its best candidates, which bounds the work where all images have the same background.
    endpoints = pairs.T.ravel()
    pair_indices = np.tile(np.arange(len(pairs)), 2)
    order = np.lexsort((-match_counts[pair_indices], endpoints))
    ranks = np.arange(len(order)) - np.searchsorted(endpoints[order], endpoints[order])
    return pairs[np.unique(pair_indices[order[ranks < MAX_CANDIDATES]])]


def find_similar_codes(codes: np.ndarray) -> np.ndarray:
    """Return (match_count, 2) rows of `codes` at a small Hamming distance that are neighbours in one sort order."""
    matches = np.zeros(0, np.int64)
    for first_byte in range(CODE_BYTES):
        keys = codes.take(range(first_byte, first_byte + 8), axis=1, mode="wrap")
        order = np.argsort(keys.view(">u8").ravel().astype(np.uint64), kind="stable")
        words = codes[order].view(np.uint64)
        for offset in range(1, SORTED_NEIGHBORS + 1):
            distances = np.bitwise_count(words[offset:] ^ words[:-offset]).sum(axis=1, dtype=np.uint8)
            close_indices = np.flatnonzero(distances <= MAX_HAMMING_DISTANCE)
            first, second = order[close_indices], order[close_indices + offset]
            matches = np.append(matches, np.minimum(first, second) * len(codes) + np.maximum(first, second))
        matches.sort()
        matches = matches[np.diff(matches, prepend=-1) > 0]
    return np.stack(np.divmod(matches, len(codes)), axis=1)


def align_signatures(first: np.ndarray, second: np.ndarray) -> np.ndarray | None:
    """Estimate the transform between two SIGNATURE records. Returns None if their thumbnails differ under it."""
    a, b = (signature["thumbnail"].astype(np.float32) for signature in (first, second))
    best_correlation = MIN_THUMBNAIL_CORRELATION
    best_transform = None
    for transform in propose_transforms(first, second):
        mask = compute_overlap_mask(transform, THUMBNAIL_SIDE)
        if not mask.any():
            continue
        correlation = cv2.computeECC(a, warp_image(b, transform), mask)
        if correlation > best_correlation:
            best_correlation = correlation
            best_transform = transform
    if best_transform is None:
        return None
    refined = refine_transform(a, b, best_transform)
    if refined is None:
        return None
    texture, difference = compare_detail(a, warp_image(b, refined), compute_overlap_mask(refined, len(a)), sigma=0.7)
    return refined if texture >= MIN_THUMBNAIL_CORRELATION or difference <= MAX_THUMBNAIL_DIFFERENCE else None


def propose_transforms(first: np.ndarray, second: np.ndarray) -> Iterator[np.ndarray]:
    """Yield every orientation and scaling if the layout codes match, and then RANSAC fits of the keypoints."""
    first_codes = first["codes"][: first["code_count"]].view(np.uint64)
    second_codes = second["codes"][: second["code_count"]].view(np.uint64)
    distances = np.bitwise_count(first_codes[:, None] ^ second_codes).sum(axis=2)
    if distances[:LAYOUT_COUNT, :LAYOUT_COUNT].min() <= MAX_MATCH_DISTANCE:
        yield from (scaling @ orientation for scaling in SCALINGS for orientation in ORIENTATIONS)
    distances = distances[LAYOUT_COUNT:, LAYOUT_COUNT:]
    matched = np.flatnonzero(distances.min(1, initial=255) <= MAX_MATCH_DISTANCE)
    if len(matched) < MIN_INLIERS:
        return
    sources = first["positions"][matched]
    targets = second["positions"][distances[matched].argmin(1)]
    for mirror in (1, -1):
        similarity, inliers = cv2.estimateAffinePartial2D(
            sources * np.array([mirror, 1], np.float32), targets, ransacReprojThreshold=INLIER_DISTANCE, maxIters=100
        )
        if similarity is not None and inliers.sum() >= MIN_INLIERS and 0.5 < np.linalg.det(similarity[:, :2]) < 2:
            yield np.vstack([similarity * [mirror, 1, 1], [0, 0, 1]])


def is_near_duplicate(first: Image.Image, second: Image.Image, transform: np.ndarray) -> bool:
    """Whether the images agree under `transform`, at up to MAX_SIDE pixels."""
    resolution = min(*first.size, *second.size, MAX_SIDE)
    for side in dict.fromkeys([COARSE_SIDE, max(resolution, COARSE_SIDE)]):
        a, b = (resize_to_square(image, side) for image in (first, second))
        refined = refine_transform(a @ LUMA, b @ LUMA, transform)
        if refined is None:
            return False
        transform = refined
        sigma = max(0.8, side / resolution)
        mask = compute_overlap_mask(transform, side, margin=round(3 * sigma))
        if not mask.any() or not has_same_detail(a, warp_image(b, transform), mask, sigma):
            return False
    return True


def has_same_detail(first: np.ndarray, second: np.ndarray, mask: np.ndarray, sigma: float) -> bool:
    """Compare two aligned RGB images. A hue shift displaces edges slightly, so it doubles the tolerance."""
    has_other_hue = np.median(np.ptp((first - second)[mask > 0], axis=1)) > MIN_HUE_CHANGE
    max_difference = MAX_LOCAL_DIFFERENCE * (2 if has_other_hue else 1)
    comparisons = (compare_detail(*pair, mask, sigma) for pair in match_colors(first, second, mask))
    return any(
        texture >= MIN_TEXTURE_CORRELATION and difference <= max_difference for texture, difference in comparisons
    )


def resize_to_square(image: Image.Image, side: int) -> np.ndarray:
    square = image.resize((side, side), Image.Resampling.LANCZOS, reducing_gap=3)
    return np.asarray(square.convert("RGB"), np.float32)


def match_colors(first: np.ndarray, second: np.ndarray, mask: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield greyscale pairs: the two lumas and, if the colours differ, each luma with its ridge fit from the other."""
    yield first @ LUMA, second @ LUMA
    inside = mask > 0
    if np.quantile(abs(first - second)[inside].max(1), 0.8) < MIN_RECOLORING:
        return  # a change in a small region is another object, and must not be fitted away
    for source, target in ((first, second @ LUMA), (second, first @ LUMA)):
        # Shifts of hue are linear between these hinges, and so is clipping.
        hinges = [source - np.roll(source, 1, 2), *(source - level for level in (140, 170, 190, 210, 230))]
        extremes = [source.max(2, keepdims=True), source.min(2, keepdims=True), np.full((*mask.shape, 1), 255)]
        features = np.concatenate([source, *extremes, *(hinge.clip(min=0) for hinge in hinges)], 2, dtype=np.float32)
        rows = features[inside].astype(float)
        change = (target - source @ LUMA)[inside]
        penalty = COLOR_PENALTY * len(rows) * np.eye(rows.shape[1])
        weights = np.linalg.solve(rows.T @ rows + penalty, rows.T @ change)
        yield source @ LUMA + features @ weights.astype(np.float32), target


def refine_transform(first: np.ndarray, second: np.ndarray, transform: np.ndarray) -> np.ndarray | None:
    """Maximise the correlation of two square grey images. None if that fails, or leaves too little overlap."""
    side = len(first)
    to_pixels = create_pixel_transform(side)
    mask = compute_overlap_mask(transform, side)
    initial = (to_pixels @ transform @ np.linalg.inv(to_pixels))[:2].astype(np.float32)
    criteria = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 12, 1e-5 if side <= COARSE_SIDE else 1e-3)
    try:
        _, affine = cv2.findTransformECCWithMask(
            first, second, mask, np.ones_like(mask), initial, cv2.MOTION_AFFINE, criteria, 3
        )
    except cv2.error:
        return None
    transform = np.linalg.inv(to_pixels) @ np.vstack([affine, [0, 0, 1]]) @ to_pixels
    first_overlap = warp_image(np.ones_like(mask), transform, cv2.INTER_NEAREST, cv2.BORDER_CONSTANT).mean()
    overlaps = first_overlap, first_overlap * abs(np.linalg.det(transform))
    return transform if min(overlaps) >= MIN_OVERLAP and max(overlaps) >= MIN_CONTAINMENT else None


def compare_detail(first: np.ndarray, second: np.ndarray, mask: np.ndarray, sigma: float) -> tuple[float, float]:
    """Compare band-passed detail, from `sigma` pixels up, of two aligned grey images inside `mask`.

    Returns its correlation, with faint detail weighted like strong detail, and the largest fraction of one window's
    detail that the other image lacks.
    """
    inside = mask > 0
    if not inside.any():
        return 0.0, 1.0
    weights = mask.astype(np.float32)
    normalizers = {scale: cv2.GaussianBlur(weights, (0, 0), scale * sigma).clip(min=1e-3) for scale in (1, 2.5)}

    def blur_inside(image: np.ndarray, scale: float = 2.5) -> np.ndarray:
        return cv2.GaussianBlur(image * weights, (0, 0), scale * sigma) / normalizers[scale]

    a, b = ((blur_inside(image, 1) - blur_inside(image)) * weights for image in (first, second))
    b *= np.clip(a.std() / max(b.std(), 1e-3), 0.5, 2)  # a change of contrast
    energy_a, energy_b = blur_inside(a * a), blur_inside(b * b)
    unit_a, unit_b = a / np.sqrt(energy_a + DETAIL_FLOOR**2), b / np.sqrt(energy_b + DETAIL_FLOOR**2)
    texture = (unit_a * unit_b).sum() / np.sqrt(np.square(unit_a).sum() * np.square(unit_b).sum() + 1e-9)
    floor = max(NOISE_FLOOR**2, 0.03 * float(energy_a[inside].max()))  # ringing grows with the contrast
    differences = blur_inside((a - b) ** 2) / (energy_a + energy_b + floor)
    return float(texture), float(differences[inside].max())


def create_pixel_transform(side: int) -> np.ndarray:
    return np.array([[side / 2, 0, (side - 1) / 2], [0, side / 2, (side - 1) / 2], [0, 0, 1]])


def warp_image(
    image: np.ndarray, transform: np.ndarray, interpolation: int = cv2.INTER_CUBIC, border: int = cv2.BORDER_REPLICATE
) -> np.ndarray:
    """Resample the second image of a pair in the coordinates of the first."""
    to_pixels = create_pixel_transform(len(image))
    affine = (to_pixels @ transform @ np.linalg.inv(to_pixels))[:2]
    return cv2.warpAffine(image, affine, image.shape[:2], flags=interpolation | cv2.WARP_INVERSE_MAP, borderMode=border)


def compute_overlap_mask(transform: np.ndarray, side: int, margin: int = 2) -> np.ndarray:
    """Return a (side, side) mask of the first image's pixels that the second covers, eroded by `margin`."""
    inside = warp_image(np.ones((side, side), np.uint8), transform, cv2.INTER_NEAREST, cv2.BORDER_CONSTANT)
    kernel = np.ones((2 * margin + 1,) * 2, np.uint8)
    return cv2.erode(inside, kernel, borderType=cv2.BORDER_CONSTANT, borderValue=[0])
