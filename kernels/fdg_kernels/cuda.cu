// The element-wise work around cuFFT and cuBLAS. Images are uint8 (N, H, W, 3); planes are float (N * 3, H, W);
// half spectra are complex (N * 3, H, W / 2 + 1). Threads are independent, and no header is needed,
// so the same source builds with bare NVRTC and, for the tests, on the host.

#define KERNEL extern "C" __global__ void
#define THREAD_OF(count)                                  \
    const int i = blockIdx.x * blockDim.x + threadIdx.x;  \
    if (i >= (count)) return

typedef unsigned char byte;

const int THIN_ROWS = 4;

__device__ inline byte to_byte(float value) { return (byte)(fminf(fmaxf(value, 0.0f), 255.0f) + 0.5f); }

__device__ inline float grey_of(const byte* pixel) { return 0.299f * pixel[0] + 0.587f * pixel[1] + 0.114f * pixel[2]; }

// One thread for each pixel.
KERNEL to_planes(int count, const byte* images, float* planes, int area) {
    THREAD_OF(count);
    const int first = i / area * 3 * area + i % area;
    for (int channel = 0; channel < 3; ++channel) planes[first + channel * area] = images[3 * i + channel];
}

// One thread for each pixel.
KERNEL to_images(int count, const float* planes, byte* images, int area) {
    THREAD_OF(count);
    const int first = i / area * 3 * area + i % area;
    for (int channel = 0; channel < 3; ++channel) images[3 * i + channel] = to_byte(planes[first + channel * area]);
}

// One thread for each byte of THIN_ROWS rows. `lines` is (N * 3, stride, W): what the disc holds, along the
// vertical basis, of which the first `depth` rows count.
KERNEL subtract_thin(int count, const byte* images, const float* lines, const float* basis, byte* out,
                     int height, int width, int stride, int depth) {
    THREAD_OF(count);
    const int length = 3 * width, bands = (height + THIN_ROWS - 1) / THIN_ROWS;
    const int place = i % length, top = i / length % bands * THIN_ROWS, image = i / length / bands;
    const float* line = lines + (image * 3 + place % 3) * stride * width + place / 3;
    float low[THIN_ROWS] = {};
    for (int k = 0; k < depth; ++k) {
        const float value = line[k * width];
        for (int row = 0; row < THIN_ROWS; ++row)
            if (top + row < height) low[row] += value * basis[k * height + top + row];
    }
    for (int row = 0; row < THIN_ROWS; ++row) {
        const int at = (image * height + top + row) * length + place;
        if (top + row < height) out[at] = to_byte(fabsf(images[at] - low[row]));
    }
}

// One thread for each frequency. cuFFT's inverse needs the columns that mirror themselves to be exactly
// Hermitian, so their lower half is taken from their upper half. Frequencies whose squared distance is below
// an image's `least_kept` are removed, and the mean then becomes `mean`.
KERNEL scale_polar(int count, const float2* spectra, float2* out, const float* alphas, const float* betas,
                   const float* least_kept, int mean, int height, int width) {
    THREAD_OF(count);
    const int columns = width / 2 + 1, v = i % columns, row = i / columns % height, image = i / columns / height / 3;
    const int u = 2 * row > height ? height - row : row;
    if (u * u + v * v < least_kept[image]) {
        out[i] = make_float2(u == 0 && v == 0 ? mean : 0, 0.0f);
        return;
    }
    const bool own_mirror = v == 0 || 2 * v == width, mirrored = own_mirror && 2 * row > height;
    const float2 z = spectra[mirrored ? i + (height - 2 * row) * columns : i];
    const float amplitude = alphas[image] * hypotf(z.x, z.y) / (height * width);
    const float phase = betas[image] * atan2f(z.y, z.x);
    const float sign = mirrored ? -1.0f : own_mirror && (row == 0 || 2 * row == height) ? 0.0f : 1.0f;
    out[i] = make_float2(amplitude * cosf(phase), sign * amplitude * sinf(phase));
}

// One thread for each pixel of the extended grey images, whose source rows and columns are given.
KERNEL extend_grey(int count, const byte* images, float* grey, const int* rows, const int* columns,
                   int height, int width, int long_height, int long_width) {
    THREAD_OF(count);
    const int x = columns[i % long_width], y = rows[i / long_width % long_height], image = i / long_width / long_height;
    grey[i] = grey_of(images + 3 * ((image * height + y) * width + x));
}

// One thread for each frequency: keeps what the separable blur removes.
KERNEL remove_blur(int count, float2* spectra, const float* row_gains, const float* column_gains,
                   int height, int width) {
    THREAD_OF(count);
    const int columns = width / 2 + 1;
    const float gain = (1.0f - row_gains[i / columns % height] * column_gains[i % columns]) / (height * width);
    spectra[i] = make_float2(gain * spectra[i].x, gain * spectra[i].y);
}

// One thread for each pixel of the result.
KERNEL crop_magnitude(int count, const float* extended, byte* out, int height, int width,
                      int long_height, int long_width, int margin) {
    THREAD_OF(count);
    const int x = i % width + margin, y = i / width % height + margin, image = i / width / height;
    out[i] = to_byte(fabsf(extended[(image * long_height + y) * long_width + x]));
}
