
west0.1.0"
tensorflow"xla"litert*V
integer_ids
wardint64
labelstr
afloat64
bfloat64
yfloat64*S
text_ids
wardint64
labelstr
afloat64
bfloat64
yfloat64*X
own_file_name
wardint64
labelstr
afloat64
bfloat64
yfloat64*Y
same_file_name
wardint64
labelstr
afloat64
bfloat64
yfloat642secure-sums2sums2extremes2custom2
per-client