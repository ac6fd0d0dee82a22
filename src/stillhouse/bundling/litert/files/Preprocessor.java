/**
 * Turns decoded pixels into the model's input with Pillow's arithmetic, as in training. Android's own scaling does not
 * antialias, which changes labels. This class needs no library; the arguments of its constructor are in model.json.
 */
public final class Preprocessor {
    private static final int PRECISION_BITS = 22; // of the fixed-point filter weights

    /** An axis is resized from {@code length} to {@code fullLength}, and keeps its central {@code outputLength}. */
    private record Axis(int length, long fullLength, int outputLength) {}

    private final int[] inputShape;
    private final int[] decodeShape;
    private final int[] cropFrom;
    private final String interpolation;
    private final String cropRounding;

    /** Shapes are {channels, height, width}. {@code cropFrom} is empty, {shorter side} or {height, width}. */
    public Preprocessor(int[] inputShape, int[] decodeShape, int[] cropFrom, String interpolation, String cropRounding) {
        this.inputShape = inputShape;
        this.decodeShape = decodeShape;
        this.cropFrom = cropFrom;
        this.interpolation = interpolation;
        this.cropRounding = cropRounding;
    }

    /** Returns height x width x channels values in [0, 1], for upright sRGB pixels as Bitmap.getPixels gives them. */
    public float[] preprocess(int[] argb, int width, int height) {
        int decodeHeight = decodeShape[1];
        int decodeWidth = decodeShape[2];
        long fullHeight = cropFrom.length == 2 ? cropFrom[0] : decodeHeight;
        long fullWidth = cropFrom.length == 2 ? cropFrom[1] : decodeWidth;
        if (cropFrom.length == 1) {
            fullHeight = (long) cropFrom[0] * height / Math.min(width, height);
            fullWidth = (long) cropFrom[0] * width / Math.min(width, height);
        }
        byte[] pixels = compositeOnWhite(argb);
        Axis rows = new Axis(height, fullHeight, decodeHeight);
        pixels = resize(pixels, rows, new Axis(width, fullWidth, decodeWidth), interpolation);
        rows = new Axis(decodeHeight, inputShape[1], inputShape[1]);
        pixels = resize(pixels, rows, new Axis(decodeWidth, inputShape[2], inputShape[2]), "bilinear");

        float[] input = new float[pixels.length];
        for (int index = 0; index < input.length; index++) input[index] = (pixels[index] & 255) / 255f;
        return input;
    }

    private byte[] compositeOnWhite(int[] argb) {
        int channels = inputShape[0];
        byte[] pixels = new byte[argb.length * channels];
        int[] rgb = new int[3];
        for (int index = 0; index < argb.length; index++) {
            int alpha = argb[index] >>> 24;
            for (int channel = 0; channel < 3; channel++) {
                int level = (argb[index] >> (16 - 8 * channel)) & 255;
                rgb[channel] = 255 - ((255 - level) * alpha + 127) / 255;
                if (channels == 3) pixels[3 * index + channel] = (byte) rgb[channel];
            }
            if (channels == 1) pixels[index] = (byte) ((rgb[0] * 19595 + rgb[1] * 38470 + rgb[2] * 7471 + 0x8000) >> 16);
        }
        return pixels;
    }

    private byte[] resize(byte[] pixels, Axis rows, Axis columns, String filter) {
        int channels = inputShape[0];
        // Each pass rounds to 8 bits, so their order matters. This is Pillow's rule.
        if (rows.length - rows.outputLength > Math.max(2 * (columns.length - columns.outputLength), 0)) {
            return resample(resample(pixels, rows, columns.length * channels, filter), columns, channels, filter);
        }
        return resample(resample(pixels, columns, channels, filter), rows, columns.outputLength * channels, filter);
    }

    /** Resamples {@code axis}, along which the values of {@code source} are {@code stride} apart. */
    private byte[] resample(byte[] source, Axis axis, int stride, String filter) {
        int length = axis.length;
        long fullLength = axis.fullLength;
        int outputLength = axis.outputLength;
        int lineCount = source.length / (length * stride);
        double margin = (fullLength - outputLength) / 2.0;
        double cropOffset = cropRounding.equals("even") ? Math.rint(margin) : Math.floor(margin);
        float start = (float) (cropOffset * ((double) length / fullLength));
        float end = (float) ((cropOffset + outputLength) * ((double) length / fullLength));
        double scale = (double) (end - start) / outputLength;
        double stretch = Math.max(scale, 1); // a wider filter antialiases
        double support = getSupport(filter) * stretch;
        boolean isNearest = filter.equals("nearest");
        double nearestCenter = start + scale / 2; // accumulated as in Pillow, whose rounding errors decide the ties

        byte[] output = new byte[lineCount * outputLength * stride];
        for (int x = 0; x < outputLength; x++, nearestCenter += scale) {
            double center = start + (x + 0.5) * scale;
            int first = isNearest ? (int) nearestCenter : Math.max((int) (center - support + 0.5), 0);
            int count = isNearest ? 1 : Math.min((int) (center + support + 0.5), length) - first;
            double[] exactWeights = new double[count];
            double total = 0;
            for (int offset = 0; offset < count; offset++) {
                exactWeights[offset] = getWeight(filter, (first + offset - center + 0.5) * (1 / stretch));
                total += exactWeights[offset];
            }
            int[] weights = new int[count];
            for (int offset = 0; offset < count; offset++) {
                weights[offset] = (int) Math.round(exactWeights[offset] / total * (1 << PRECISION_BITS));
            }
            for (int line = 0; line < lineCount; line++) {
                for (int index = 0; index < stride; index++) {
                    int sum = 1 << (PRECISION_BITS - 1);
                    for (int offset = 0; offset < count; offset++) {
                        sum += (source[(line * length + first + offset) * stride + index] & 255) * weights[offset];
                    }
                    int level = Math.max(0, Math.min(sum >> PRECISION_BITS, 255));
                    output[(line * outputLength + x) * stride + index] = (byte) level;
                }
            }
        }
        return output;
    }

    private static double getSupport(String filter) {
        return switch (filter) {
            case "box" -> 0.5;
            case "bicubic" -> 2;
            case "lanczos" -> 3;
            default -> 1;
        };
    }

    private static double getWeight(String filter, double offset) {
        double x = Math.abs(offset);
        return switch (filter) {
            case "nearest" -> 1;
            case "box" -> offset > -0.5 && offset <= 0.5 ? 1 : 0;
            case "bilinear" -> Math.max(1 - x, 0);
            case "hamming" -> x < 1 ? computeSinc(x) * (0.54 + 0.46 * Math.cos(Math.PI * x)) : 0;
            case "bicubic" -> x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? -0.5 * (((x - 5) * x + 8) * x - 4) : 0;
            case "lanczos" -> x < 3 ? computeSinc(x) * computeSinc(x / 3) : 0;
            default -> throw new IllegalArgumentException("Unknown interpolation=" + filter);
        };
    }

    private static double computeSinc(double x) {
        return x == 0 ? 1 : Math.sin(Math.PI * x) / (Math.PI * x);
    }
}
