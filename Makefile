.PHONY: proto
proto:
	.envs/proto/bin/python -m grpc_tools.protoc -Iproto --python_out=client --pyi_out=client \
		--grpc_python_out=client proto/calibfeed/v1/*.proto
