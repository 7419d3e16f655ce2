WORKER_NATIVE = offloadd/worker/_watch.abi3.so
NATIVE += $(WORKER_NATIVE)

$(WORKER_NATIVE): $(wildcard offloadd/worker/native/*.[ch] protocol/native/*.h) | $(PROTOCOL_NATIVE)
	$(CC) $(NATIVE_FLAGS) -isystem $(PYTHON_INCLUDE) -Iprotocol/native -shared $(filter %.c,$^) \
	  -o $@.$$$$ && mv $@.$$$$ $@
