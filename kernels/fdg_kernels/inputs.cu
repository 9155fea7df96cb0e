// From stored uint8 images (N, H, W, 1 or 3) to the network's float input (N, size, size, 3): crop, resize, flip,
// jitter and normalisation, with no array between them. It is compiled after cuda.cu, under the same rules.

// The columns of `drawn`, which has a row for each image.
const int TOP = 0, LEFT = 1, HEIGHT = 2, WIDTH = 3, FLIP = 4, GREY = 5, ORDER = 6, FACTORS = 10, DRAWN = 14;
const int BRIGHTNESS = 0, CONTRAST = 1, SATURATION = 2, HUE = 3;
const int MEAN_ROWS = 16;
const float MEAN_UNIT = 4194304.0f;  // Means are summed as integers, whose sum does not depend on the order.

struct Colour { float r, g, b; };

__device__ inline float clamped(float value, float highest) { return fminf(fmaxf(value, 0.0f), highest); }

__device__ inline float brightness_of(Colour c) { return 0.299f * c.r + 0.587f * c.g + 0.114f * c.b; }

// The antialiased bilinear filter along one axis of a crop, for one place of the result.
struct Taps {
    float centre, reach;
    int first, end;
    __device__ Taps(int place, float length, int size)
        : centre((place + 0.5f) * length / size), reach(fmaxf(length / size, 1.0f)),
          first((int)fmaxf(centre - reach + 0.5f, 0.0f)), end((int)fminf(centre + reach + 0.5f, length)) {}
    __device__ float weight(int source) const { return fmaxf(1.0f - fabsf(source + 0.5f - centre) / reach, 0.0f); }
};

__device__ inline Colour resized(const byte* image, const float* drawn, int y, int x, int width, int channels,
                                 int size) {
    const Taps down(y, drawn[HEIGHT], size), across(drawn[FLIP] > 0 ? size - 1 - x : x, drawn[WIDTH], size);
    const byte* corner = image + ((int)drawn[TOP] * width + (int)drawn[LEFT]) * channels;
    const int step = channels / 3;  // A grey image gives its one channel three times.
    Colour sum = {0.0f, 0.0f, 0.0f};
    float total = 0.0f;
    for (int row = down.first; row < down.end; ++row)
        for (int column = across.first; column < across.end; ++column) {
            const byte* pixel = corner + (row * width + column) * channels;
            const float weight = down.weight(row) * across.weight(column);
            sum = {sum.r + weight * pixel[0], sum.g + weight * pixel[step], sum.b + weight * pixel[2 * step]};
            total += weight;
        }
    return {sum.r / total, sum.g / total, sum.b / total};
}

__device__ inline float hue_channel(float sextant, float value, float chroma) {
    const float wrapped = sextant - 6.0f * floorf(sextant / 6.0f);
    return value - chroma * clamped(fminf(wrapped, 4.0f - wrapped), 1.0f);
}

__device__ inline Colour turned(Colour c, float turn) {
    const float value = fmaxf(c.r, fmaxf(c.g, c.b)), chroma = value - fminf(c.r, fminf(c.g, c.b));
    const float rise = c.r >= value ? c.g - c.b : c.g >= value ? c.b - c.r + 2 * chroma : c.r - c.g + 4 * chroma;
    const float sextant = rise / fmaxf(chroma, 1e-12f) + 6.0f * turn;
    return {hue_channel(sextant + 5, value, chroma), hue_channel(sextant + 3, value, chroma),
            hue_channel(sextant + 1, value, chroma)};
}

// The colour operations in the image's own order. `until_contrast` stops at the one that needs `mean`.
__device__ inline Colour jittered(Colour c, const float* drawn, float mean, bool until_contrast) {
    for (int slot = 0; slot < 4; ++slot) {
        const int operation = (int)drawn[ORDER + slot];
        const float factor = drawn[FACTORS + operation];
        if (operation == CONTRAST && until_contrast) break;
        if (operation == HUE) {
            if (factor != 0.0f) c = turned(c, factor);
            continue;
        }
        const float towards = operation == BRIGHTNESS ? 0.0f : operation == SATURATION ? brightness_of(c) : mean;
        const float rest = (1.0f - factor) * towards;
        c = {clamped(factor * c.r + rest, 255.0f), clamped(factor * c.g + rest, 255.0f),
             clamped(factor * c.b + rest, 255.0f)};
    }
    return c;
}

// One thread for each column of MEAN_ROWS rows of the result. Adds to `means`, which start at zero.
KERNEL contrast_means(int count, const byte* images, const float* drawn, int* means, int height, int width,
                      int channels, int size) {
    THREAD_OF(count);
    const int bands = (size + MEAN_ROWS - 1) / MEAN_ROWS, top = i / size % bands * MEAN_ROWS, image = i / size / bands;
    const byte* source = images + (long long)image * height * width * channels;
    const float* own = drawn + image * DRAWN;
    float sum = 0.0f;
    for (int y = top; y < top + MEAN_ROWS && y < size; ++y)
        sum += brightness_of(jittered(resized(source, own, y, i % size, width, channels, size), own, 0.0f, true));
    atomicAdd(means + image, (int)(sum / (size * size) * MEAN_UNIT + 0.5f));
}

// One thread for each pixel of the result. `scales` holds a factor for each channel, and then an offset.
KERNEL network_inputs(int count, const byte* images, const float* drawn, const int* means, const float* scales,
                      float* out, int height, int width, int channels, int size) {
    THREAD_OF(count);
    const int image = i / size / size;
    const byte* source = images + (long long)image * height * width * channels;
    const float* own = drawn + image * DRAWN;
    Colour c = resized(source, own, i / size % size, i % size, width, channels, size);
    c = jittered(c, own, means[image] / MEAN_UNIT, false);
    if (own[GREY] > 0) c.r = c.g = c.b = brightness_of(c);
    float* pixel = out + 3LL * i;
    pixel[0] = c.r * scales[0] + scales[3];
    pixel[1] = c.g * scales[1] + scales[4];
    pixel[2] = c.b * scales[2] + scales[5];
}
