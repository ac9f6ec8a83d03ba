// Keeps the stream busy while the host queues the work to be timed, so that events see none of the host's time.

extern "C" __global__ void delay(long long cycles) {
    const long long start = clock64();
    while (clock64() - start < cycles) {}
}
