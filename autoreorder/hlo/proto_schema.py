"""The parts of XLA's `hlo.proto` and `xla_data.proto` that we read or write. Other fields pass through untouched."""

from autoreorder.protobuf import message_classes

# A message that repeats across instructions, or that may be huge, is declared as `bytes` and parsed apart.
MESSAGES = message_classes({
    "HloProto": "bytes hlo_module = 1; bytes buffer_assignment = 3",
    "Module": """
        string name = 1; string entry_computation_name = 2; repeated Computation computations = 3;
        int64 entry_computation_id = 6; Schedule schedule = 7; Donations input_output_alias = 8;
        DeviceAssignment device_assignment = 15; StackFrameIndex stack_frame_index = 17;
        StringMap frontend_attributes = 19; string device_type = 21; repeated bytes payloads = 22;
        bytes host_program_shape = 4; int64 id = 5; int64 pjrt_id = 23""",
    "Schedule": "repeated ScheduleEntry sequences = 1",
    "ScheduleEntry": "int64 key = 1; Sequence value = 2",
    "Sequence": "repeated int64 instruction_ids = 1",
    "Donations": "repeated Alias entries = 1",
    "Alias": "repeated int64 output_index = 1; int64 number = 2; repeated int64 index = 3; int32 kind = 4",
    "DeviceAssignment": "int32 replica_count = 1; int32 computation_count = 2",
    "StackFrameIndex": """
        repeated string file_names = 1; repeated string function_names = 2; repeated FileLocation file_locations = 3;
        repeated StackFrame stack_frames = 4""",
    "FileLocation": """
        int32 file_name_id = 1; int32 function_name_id = 2; int32 line = 3; int32 column = 4; int32 end_line = 5;
        int32 end_column = 6""",
    "StackFrame": "int32 file_location_id = 1; int32 parent_frame_id = 2",
    "Computation": """
        string name = 1; repeated Instruction instructions = 2; ProgramShape program_shape = 4; int64 id = 5;
        int64 root_id = 6; string execution_thread = 8""",
    "ProgramShape": "repeated bytes parameters = 1; bytes result = 2; repeated string parameter_names = 3",
    # Where text has an attribute for a field, the field has the attribute's name.
    "Instruction": """
        string name = 1; string opcode = 2; bytes shape = 3; Metadata metadata = 7; bytes literal = 8;
        int64 parameter_number = 9; string kind = 11; int64 index = 13; repeated int64 dimensions = 14;
        Window window = 15; ConvolutionDimensions dim_labels = 16; repeated Slice slice = 17;
        int32 exponent_bits = 18; int32 mantissa_bits = 19; repeated int64 dynamic_slice_sizes = 20;
        Padding padding = 21; int64 channel_id = 26; string custom_call_target = 28; DotDimensions dot = 30;
        int32 fft_type = 31; repeated int64 fft_length = 32; GatherDimensions gather = 33;
        repeated int64 slice_sizes = 34; int64 id = 35; repeated int64 operand_ids = 36;
        repeated int64 control_predecessor_ids = 37; repeated int64 called_computation_ids = 38;
        Sharding sharding = 40; bytes backend_config = 43; bool is_host_transfer = 47; ScatterDimensions scatter = 48;
        repeated Group replica_groups = 49; int64 feature_group_count = 50; Precision precision = 51;
        repeated Pair source_target_pairs = 52; int64 batch_group_count = 58;
        TriangularSolve triangular_solve = 59; bool is_stable = 60; Cholesky cholesky = 62; string direction = 63;
        bool custom_call_has_side_effect = 65; bool indices_are_sorted = 67; StringMap frontend_attributes = 68;
        bool unique_indices = 69; bool use_global_device_ids = 71; repeated Alias output_to_operand_aliasing = 74;
        int32 schedule = 76; int32 api_version = 77; string async_execution_thread = 79; int64 k = 81;
        bool largest = 85; bytes listed_groups = 87; bytes original_value = 88; bool is_composite = 89;
        RaggedDotDimensions ragged_dot = 90; IotaGroups iota_groups = 92; MeshGroups mesh_groups = 93;
        Payload backend_config_payload = 99""",
    # To compare bodies. Their other fields pass through, and `int32` keeps the part of an id that is local.
    "BareModule": "repeated bytes computations = 3",
    "BareComputation": """
        bytes name = 1; repeated BareInstruction instructions = 2; bytes program_shape = 4; int64 id = 5;
        int32 root_id = 6""",
    "BareInstruction": """
        string name = 1; bytes metadata = 7; int32 id = 35; repeated int32 operand_ids = 36;
        repeated int32 control_predecessor_ids = 37; repeated int64 called_computation_ids = 38;
        bytes original_value = 88""",
    "Payload": "bytes value = 1; int64 id = 2",
    "StringMap": "repeated StringEntry entries = 1",
    "StringEntry": "string key = 1; string value = 2",
    "Metadata": """
        string op_type = 1; string op_name = 2; string source_file = 3; int32 source_line = 4;
        string deduplicated_name = 12; int32 stack_frame_id = 15; string scheduling_name = 16;
        int32 source_end_line = 17; int32 source_column = 18; int32 source_end_column = 19""",
    "Shape": """
        int32 element_type = 2; repeated int64 dimensions = 3; repeated Shape tuple_shapes = 4; Layout layout = 5;
        repeated bool is_dynamic_dimension = 6""",
    "Layout": """
        repeated int64 minor_to_major = 1; repeated Tile tiles = 6; int64 element_size_in_bits = 7;
        int64 memory_space = 8""",
    "Tile": "repeated int64 dimensions = 1",
    "Literal": """
        repeated bool preds = 2; repeated int32 s32s = 4; repeated int64 s64s = 5; repeated uint32 u32s = 6;
        repeated uint64 u64s = 7""",
    "LiteralShape": "bytes shape = 1",
    "Sharding": "int32 type = 1; repeated int64 tiles = 3; NamedSharding named = 14",
    "NamedSharding": "Mesh mesh = 2; repeated DimensionSharding dimensions = 3",
    "DimensionSharding": "repeated AxisReference axes = 1",
    "Window": "repeated WindowDimension dimensions = 1",
    "WindowDimension": """
        int64 size = 1; int64 stride = 2; int64 padding_low = 3; int64 padding_high = 4; int64 rhs_dilate = 5;
        int64 lhs_dilate = 6; bool rhs_reversal = 7""",
    "ConvolutionDimensions": """
        int64 kernel_input = 3; int64 kernel_output = 4; repeated int64 kernel_spatial = 6; int64 input_batch = 7;
        int64 input_feature = 8; int64 output_batch = 9; int64 output_feature = 10;
        repeated int64 input_spatial = 11; repeated int64 output_spatial = 12""",
    "Slice": "int64 start = 1; int64 limit = 2; int64 stride = 3",
    "Padding": "repeated PaddingDimension dimensions = 1",
    "PaddingDimension": "int64 low = 1; int64 high = 2; int64 interior = 3",
    "DotDimensions": """
        repeated int64 lhs_contracting_dims = 1; repeated int64 rhs_contracting_dims = 2;
        repeated int64 lhs_batch_dims = 3; repeated int64 rhs_batch_dims = 4""",
    "RaggedDotDimensions": """
        DotDimensions dot = 1; repeated int64 lhs_ragged_dims = 2; repeated int64 rhs_group_dims = 3""",
    "GatherDimensions": """
        repeated int64 offset_dims = 1; repeated int64 collapsed_slice_dims = 2; repeated int64 start_index_map = 3;
        int64 index_vector_dim = 4; repeated int64 operand_batching_dims = 5;
        repeated int64 start_indices_batching_dims = 6""",
    "ScatterDimensions": """
        repeated int64 update_window_dims = 1; repeated int64 inserted_window_dims = 2;
        repeated int64 scatter_dims_to_operand_dims = 3; int64 index_vector_dim = 4;
        repeated int64 input_batching_dims = 5; repeated int64 scatter_indices_batching_dims = 6""",
    "Precision": "repeated int32 operand_precision = 1; int32 algorithm = 2",
    "TriangularSolve": "bool left_side = 1; bool lower = 2; bool unit_diagonal = 3",
    "Cholesky": "bool lower = 1",
    "Pair": "int64 source = 1; int64 target = 2",
    "Group": "repeated int64 ids = 1",
    "ListedGroups": "repeated Group groups = 1; IotaGroups iota = 2",
    "IotaGroups": """
        int64 group_count = 1; int64 group_size = 2; repeated int64 reshape = 3; repeated int32 transpose = 4""",
    "MeshGroups": "Mesh mesh = 1; repeated AxisReference axes = 2",
    "Mesh": "repeated Axis axes = 1; repeated int64 device_ids = 2; MeshIota iota = 3",
    "MeshIota": "repeated int64 reshape = 1; repeated int64 transpose = 2",
    "Axis": "string name = 1; int64 size = 2",
    "AxisReference": "int64 index = 1; SubAxis part = 2",
    "SubAxis": "int64 pre_size = 1; int64 size = 2",
})  # fmt: skip

# XLA's enums, each as its names in the order of their numbers.
ELEMENT_TYPES = (
    "invalid", "pred", "s8", "s16", "s32", "s64", "u8", "u16", "u32", "u64", "f16", "f32", "f64", "tuple", "opaque",
    "c64", "bf16", "token", "c128", "f8e5m2", "f8e4m3fn", "s4", "u4", "f8e4m3b11fnuz", "f8e5m2fnuz", "f8e4m3fnuz",
    "s2", "u2", "f8e4m3", "f8e3m4", "s1", "u1", "f4e2m1fn", "f8e8m0fnu", "buffer", "f6e3m2fn", "f6e2m3fn",
)  # fmt: skip
FFT_TYPES = ("FFT", "IFFT", "RFFT", "IRFFT")
PRECISIONS = ("default", "high", "highest")
DOT_ALGORITHMS = (
    "unset", "dot_any_f8_any_f8_f32", "dot_any_f8_any_f8_f32_fast_accum", "dot_f16_f16_f16", "dot_f16_f16_f32",
    "dot_bf16_bf16_bf16", "dot_bf16_bf16_f32", "dot_bf16_bf16_f32_x3", "dot_bf16_bf16_f32_x6", "dot_tf32_tf32_f32",
    "dot_tf32_tf32_f32_x3", "dot_f32_f32_f32", "dot_f64_f64_f64", "dot_bf16_bf16_f32_x9",
)  # fmt: skip
SCHEDULE_HINTS = ("SCHEDULE_NONE", "SCHEDULE_LATEST", "SCHEDULE_EARLIEST")
API_VERSIONS = (
    "API_VERSION_UNSPECIFIED", "API_VERSION_ORIGINAL", "API_VERSION_STATUS_RETURNING",
    "API_VERSION_STATUS_RETURNING_UNIFIED", "API_VERSION_TYPED_FFI",
)  # fmt: skip

# Since 2025 an instruction's id is its computation's id, shifted by this, plus its own number there.
LOCAL_ID_BITS = 32
