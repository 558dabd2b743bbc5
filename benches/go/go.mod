module bench

go 1.24

require tenon v0.0.0

replace tenon => ../../bindings/go
