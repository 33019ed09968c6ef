extern "C" __global__ void taper_nothing() {}
// Taper kernel, format 1, binary 693f10d9fdb285ed
