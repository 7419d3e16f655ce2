CUDA_LAUNCHER := offloadd/backends/cuda/liboffload_launcher.so
NATIVE += $(CUDA_LAUNCHER)

$(CUDA_LAUNCHER): $(wildcard offloadd/backends/cuda/*.[ch]) protocol/native/spin.h
	$(CC) $(NATIVE_FLAGS) -Iprotocol/native -shared -o $@.$$$$.tmp $(filter %.c,$^) && mv $@.$$$$.tmp $@
