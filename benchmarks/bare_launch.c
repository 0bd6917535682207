/* The floor: the driver's launch in a loop, with no allocation, dispatch or Python. */
typedef int (*Launch)(void* function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                      unsigned shared_bytes, void* stream, void** parameters, void** extra);

int launch_add(Launch launch, void* function, unsigned blocks, unsigned threads, void* stream,
               void* x, void* y, void* out, int count, int times) {
  void* no_scratch = 0;
  void* parameters[] = {&x, &y, &out, &count, &no_scratch, &no_scratch};
  int status = 0;
  while (status == 0 && times-- > 0) {
    status = launch(function, blocks, 1, 1, threads, 1, 1, 0, stream, parameters, 0);
  }
  return status;
}
