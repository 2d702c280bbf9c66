; trapd rig program, for a Delta DVP-EH3.
;
; NOT YET RUN ON A PHYSICAL PLC. Read docs/install/first-power-up.md before loading it.
; docs/reference/plc.md has the wiring table and the register map.
; Text after a semicolon is a comment, and need not be entered.

; ===== Start =====
; Clear every command and parameter, but not the latched relays.
LD     M1002               ; first_scan
ZRST   D100 D197           ; first_host_register, last_host_register
ZRST   D20 D34             ; first_work_register, last_work_register
ZRST   M10 M57             ; first_relay, last_relay
; Replace what an earlier program may have left.
MOV    K0 D1222            ; direction_lead_time_0
MOV    K0 D1223            ; direction_lead_time_1
MOV    K1 D1121            ; unit_id, unit_id_register
; Both ports take the format of [plc].
MOV    H86 D1036           ; port_format, com1.format
SET    M1138               ; com1.keep_format
RST    M1139               ; com1.rtu_mode
MOV    H86 D1120           ; port_format, com2.format
SET    M1120               ; com2.keep_format
RST    M1143               ; com2.rtu_mode

; ===== Heartbeat =====
; The timer restarts each time the host writes a new value.
LD=    D100 D117           ; heartbeat, heartbeat_echo
TMR    T0 K32767           ; heartbeat_timer
LD<>   D130 K0             ; geometry_id
OUT    M26                 ; configured
LD<>   D100 D117           ; heartbeat, heartbeat_echo
OR<    T0 D131             ; heartbeat_timer, motion_timeout
AND    M26                 ; configured
OUT    M12                 ; host_alive
LD     M1000               ; running
MOV    D100 D117           ; heartbeat, heartbeat_echo
MOV    K13882 D116         ; program_signature, signature
MOV    K0 D121             ; interlock
OUT    M19                 ; current_program

; ===== Emergency stop =====
; The stop itself is hard-wired. This latches it, through power cuts too.
; The reset acts on the button's falling edge, so a stuck button resets nothing.
LDF    X15                 ; reset_button
RST    M500                ; emergency_latch
LDI    X14                 ; emergency_clear
SET    M500                ; emergency_latch

; ===== Accept a command =====
; Only a new sequence number starts a command, so a repeated write is harmless.
LD<>   D102 D119           ; sequence, accepted_sequence
OUT    M27                 ; new_command
MOV    D102 D119           ; sequence, accepted_sequence
MOV    K10 D120            ; result.busy, result
LD     M27                 ; new_command
AND=   D103 K2             ; action, action.move
OUT    M28                 ; new_move
LD     M27                 ; new_command
AND=   D103 K1             ; action, action.home
RST    M10                 ; homed
SET    M29                 ; clearing_alarms

; ===== Interlocks =====
; A later rung overrides an earlier one.
; Channel 0: a target beyond its travel.
LD<>   D136 K0             ; enabled
OUT    M34                 ; in_use
DLD<   D104 D138           ; target, min_position
DOR>   D104 D140           ; target, max_position
AND    M34                 ; in_use
AND    M28                 ; new_move
MOV    K50 D121            ; result.out_of_range, interlock
; Channel 1: a target beyond its travel.
LD<>   D154 K0             ; enabled
OUT    M38                 ; in_use
DLD<   D106 D156           ; target, min_position
DOR>   D106 D158           ; target, max_position
AND    M38                 ; in_use
AND    M28                 ; new_move
MOV    K51 D121            ; result.out_of_range, interlock
; Channel 2: a target beyond its travel.
LD<>   D172 K0             ; enabled
OUT    M42                 ; in_use
DLD<   D108 D174           ; target, min_position
DOR>   D108 D176           ; target, max_position
AND    M42                 ; in_use
AND    M28                 ; new_move
MOV    K52 D121            ; result.out_of_range, interlock
; A move before homing, a command during another, or a heartbeat timeout.
LD     M28                 ; new_move
ANI    M10                 ; homed
MOV    K40 D121            ; result.not_homed, interlock
LD     M27                 ; new_command
AND    M11                 ; active
MOV    K30 D121            ; result.interrupted, interlock
LDI    M12                 ; host_alive
MOV    K60 D121            ; result.no_heartbeat, interlock
; No parameters, or a changed geometry.
LDI    M26                 ; configured
OR<>   D130 D118           ; geometry_id, geometry_id_echo
MOV    D130 D118           ; geometry_id, geometry_id_echo
MOV    K70 D121            ; result.no_settings, interlock
; Channel 0: only the position shows pulses and the end of a run. Delta's done flags can stay
; set, and its busy flags differ between models.
DLD<>  D1336 D110          ; position, reported_position
OUT    M46                 ; pulsing
DMOV   D1336 D110          ; position, reported_position
RST    M48                 ; awaiting_pulse
; The position has not changed for 30 ms, or for 0.2 s although it should.
LDI    M46                 ; pulsing
ANI    M37                 ; phase_start
TMR    T201 K20            ; rest_timer
AND>=  T201 K3             ; rest_timer
OUT    M47                 ; at_rest
LD     M35                 ; driving
OR     M48                 ; awaiting_pulse
AND    M47                 ; at_rest
AND    T201                ; rest_timer
MOV    K140 D121           ; result.pulse_output, interlock
; Homing ran its full distance and the switch did not change.
DLD=   D110 D20            ; reported_position, goal
AND    M35                 ; driving
OUT    M36                 ; goal_reached
RST    M48                 ; awaiting_pulse
AND<   D32 K4              ; phase
MOV    K80 D121            ; result.homing_failed, interlock
; The motor is not in position 2 s after its last pulse.
LD     M34                 ; in_use
ANI    M46                 ; pulsing
ANI    X3                  ; in_position
ANI    M29                 ; clearing_alarms
TMR    T5 K20              ; stall_timer
AND    T5                  ; stall_timer
MOV    K90 D121            ; result.stalled, interlock
; The drive has an alarm.
LD     M34                 ; in_use
ANI    X2                  ; servo_ready
ANI    M29                 ; clearing_alarms
MOV    K100 D121           ; result.servo_alarm, interlock
; A limit switch. Once homed, the home switch is the near limit.
LD     M10                 ; homed
ANI    X0                  ; home_clear
ORI    X1                  ; far_clear
AND    M34                 ; in_use
MOV    K110 D121           ; result.limit_switch, interlock
; Channel 1: only the position shows pulses and the end of a run. Delta's done flags can stay
; set, and its busy flags differ between models.
DLD<>  D1338 D112          ; position, reported_position
OUT    M49                 ; pulsing
DMOV   D1338 D112          ; position, reported_position
RST    M51                 ; awaiting_pulse
; The position has not changed for 30 ms, or for 0.2 s although it should.
LDI    M49                 ; pulsing
ANI    M41                 ; phase_start
TMR    T202 K20            ; rest_timer
AND>=  T202 K3             ; rest_timer
OUT    M50                 ; at_rest
LD     M39                 ; driving
OR     M51                 ; awaiting_pulse
AND    M50                 ; at_rest
AND    T202                ; rest_timer
MOV    K141 D121           ; result.pulse_output, interlock
; Homing ran its full distance and the switch did not change.
DLD=   D112 D24            ; reported_position, goal
AND    M39                 ; driving
OUT    M40                 ; goal_reached
RST    M51                 ; awaiting_pulse
AND<   D33 K4              ; phase
MOV    K81 D121            ; result.homing_failed, interlock
; The motor is not in position 2 s after its last pulse.
LD     M38                 ; in_use
ANI    M49                 ; pulsing
ANI    X7                  ; in_position
ANI    M29                 ; clearing_alarms
TMR    T7 K20              ; stall_timer
AND    T7                  ; stall_timer
MOV    K91 D121            ; result.stalled, interlock
; The drive has an alarm.
LD     M38                 ; in_use
ANI    X6                  ; servo_ready
ANI    M29                 ; clearing_alarms
MOV    K101 D121           ; result.servo_alarm, interlock
; A limit switch. Once homed, the home switch is the near limit.
LD     M10                 ; homed
ANI    X4                  ; home_clear
ORI    X5                  ; far_clear
AND    M38                 ; in_use
MOV    K111 D121           ; result.limit_switch, interlock
; Channel 2: only the position shows pulses and the end of a run. Delta's done flags can stay
; set, and its busy flags differ between models.
DLD<>  D1375 D114          ; position, reported_position
OUT    M52                 ; pulsing
DMOV   D1375 D114          ; position, reported_position
RST    M54                 ; awaiting_pulse
; The position has not changed for 30 ms, or for 0.2 s although it should.
LDI    M52                 ; pulsing
ANI    M45                 ; phase_start
TMR    T203 K20            ; rest_timer
AND>=  T203 K3             ; rest_timer
OUT    M53                 ; at_rest
LD     M43                 ; driving
OR     M54                 ; awaiting_pulse
AND    M53                 ; at_rest
AND    T203                ; rest_timer
MOV    K142 D121           ; result.pulse_output, interlock
; Homing ran its full distance and the switch did not change.
DLD=   D114 D28            ; reported_position, goal
AND    M43                 ; driving
OUT    M44                 ; goal_reached
RST    M54                 ; awaiting_pulse
AND<   D34 K4              ; phase
MOV    K82 D121            ; result.homing_failed, interlock
; The motor is not in position 2 s after its last pulse.
LD     M42                 ; in_use
ANI    M52                 ; pulsing
ANI    X13                 ; in_position
ANI    M29                 ; clearing_alarms
TMR    T9 K20              ; stall_timer
AND    T9                  ; stall_timer
MOV    K92 D121            ; result.stalled, interlock
; The drive has an alarm.
LD     M42                 ; in_use
ANI    X12                 ; servo_ready
ANI    M29                 ; clearing_alarms
MOV    K102 D121           ; result.servo_alarm, interlock
; A limit switch. Once homed, the home switch is the near limit.
LD     M10                 ; homed
ANI    X10                 ; home_clear
ORI    X11                 ; far_clear
AND    M42                 ; in_use
MOV    K112 D121           ; result.limit_switch, interlock
; Operator safety has the highest priority.
LDI    X16                 ; motion_allowed
OUT    M17                 ; in_maintenance
MOV    K120 D121           ; result.maintenance, interlock
LD     M500                ; emergency_latch
MOV    K130 D121           ; result.emergency_stop, interlock

; ===== Halt =====
; A halted command never resumes, and a rig halted in motion must be homed again.
LD<>   D121 K0             ; interlock
OUT    M31                 ; halt
RST    M29                 ; clearing_alarms
RST    M30                 ; homing
AND=   D120 K10            ; result, result.busy
MOV    D121 D120           ; interlock, result
LD     M31                 ; halt
AND    M11                 ; active
OR>=   D121 K70            ; interlock, result.no_settings
RST    M10                 ; homed

; ===== Homing starts by clearing the drives' alarms =====
LD     M29                 ; clearing_alarms
OUT    Y11                 ; alarm_reset
TMR    T1 K2               ; alarm_reset_timer
AND    T1                  ; alarm_reset_timer
OUT    M32                 ; homing_start
RST    M29                 ; clearing_alarms
SET    M30                 ; homing

; ===== Channel 0 =====
; Phases: 0 idle, 1 seek the home switch, 2 back off, 3 approach it slowly,
; 4 move to zero, 5 travel, 6 settle. The second approach detects a false first trigger.
LD     M32                 ; homing_start
AND    M34                 ; in_use
MOV    K1 D32              ; phase
LD     M28                 ; new_move
AND    M34                 ; in_use
DMOV   D104 D20            ; target, goal
DMOV   D142 D22            ; speed, rate
MOV    K5 D32              ; phase
LD     M31                 ; halt
MOV    K0 D32              ; phase
RST    M35                 ; driving
RST    M48                 ; awaiting_pulse
; Zero is measured from the switch's trigger point, not from where the axis then stops.
LD=    D32 K3              ; phase
ANI    X0                  ; home_clear
DADD   D1336 D152 D20      ; position, clearance, goal
; End a phase.
LD=    D32 K2              ; phase
AND    X0                  ; home_clear
TMR    T6 K1               ; back_off_timer
AND    T6                  ; back_off_timer
OUT    M33                 ; backed_off
LD=    D32 K1              ; phase
OR=    D32 K3              ; phase
ANI    X0                  ; home_clear
OR     M33                 ; backed_off
LD>=   D32 K4              ; phase
AND    M36                 ; goal_reached
ORB
RST    M35                 ; driving
INC    D32                 ; phase
LD=    D32 K6              ; phase
AND    X3                  ; in_position
MOV    K0 D32              ; phase
; The channel's only pulse instruction. It stands between ending one phase and
; starting the next, so that it is off for a scan between two runs.
LD     M35                 ; driving
DDRVA  D20 D22 Y0 Y1       ; goal, rate, pulse_output, direction_output
; Start a phase, once the last run has come to rest.
LD>    D32 K0              ; phase
AND<   D32 K6              ; phase
ANI    M35                 ; driving
ANI    M48                 ; awaiting_pulse
AND    M47                 ; at_rest
OUT    M37                 ; phase_start
SET    M35                 ; driving
SET    M48                 ; awaiting_pulse
RST    M1334               ; pause
MOV    K200 D1340          ; start_rate, start_frequency
MOV    D137 D1343          ; ramp, ramp_time
MOV    D137 D1348          ; ramp, braking_time
LD     M37                 ; phase_start
AND=   D32 K1              ; phase
DADD   D1336 D148 D20      ; position, seek_distance, goal
DMOV   D144 D22            ; seek_speed, rate
LD     M37                 ; phase_start
AND=   D32 K2              ; phase
DSUB   D1336 D150 D20      ; position, probe_distance, goal
DMOV   D146 D22            ; creep_speed, rate
LD     M37                 ; phase_start
AND=   D32 K3              ; phase
DADD   D1336 D150 D20      ; position, probe_distance, goal
LD     M37                 ; phase_start
AND=   D32 K4              ; phase
DMOV   D144 D22            ; seek_speed, rate
LD     M37                 ; phase_start
AND=   D32 K5              ; phase
AND    M30                 ; homing
DMOV   K0 D1336            ; position
DMOV   K0 D20              ; goal

; ===== Channel 1 =====
; Phases: 0 idle, 1 seek the home switch, 2 back off, 3 approach it slowly,
; 4 move to zero, 5 travel, 6 settle. The second approach detects a false first trigger.
LD     M32                 ; homing_start
AND    M38                 ; in_use
MOV    K1 D33              ; phase
LD     M28                 ; new_move
AND    M38                 ; in_use
DMOV   D106 D24            ; target, goal
DMOV   D160 D26            ; speed, rate
MOV    K5 D33              ; phase
LD     M31                 ; halt
MOV    K0 D33              ; phase
RST    M39                 ; driving
RST    M51                 ; awaiting_pulse
; Zero is measured from the switch's trigger point, not from where the axis then stops.
LD=    D33 K3              ; phase
ANI    X4                  ; home_clear
DADD   D1338 D170 D24      ; position, clearance, goal
; End a phase.
LD=    D33 K2              ; phase
AND    X4                  ; home_clear
TMR    T8 K1               ; back_off_timer
AND    T8                  ; back_off_timer
OUT    M33                 ; backed_off
LD=    D33 K1              ; phase
OR=    D33 K3              ; phase
ANI    X4                  ; home_clear
OR     M33                 ; backed_off
LD>=   D33 K4              ; phase
AND    M40                 ; goal_reached
ORB
RST    M39                 ; driving
INC    D33                 ; phase
LD=    D33 K6              ; phase
AND    X7                  ; in_position
MOV    K0 D33              ; phase
; The channel's only pulse instruction. It stands between ending one phase and
; starting the next, so that it is off for a scan between two runs.
LD     M39                 ; driving
DDRVA  D24 D26 Y2 Y3       ; goal, rate, pulse_output, direction_output
; Start a phase, once the last run has come to rest.
LD>    D33 K0              ; phase
AND<   D33 K6              ; phase
ANI    M39                 ; driving
ANI    M51                 ; awaiting_pulse
AND    M50                 ; at_rest
OUT    M41                 ; phase_start
SET    M39                 ; driving
SET    M51                 ; awaiting_pulse
RST    M1335               ; pause
MOV    K200 D1352          ; start_rate, start_frequency
MOV    D155 D1353          ; ramp, ramp_time
MOV    D155 D1349          ; ramp, braking_time
LD     M41                 ; phase_start
AND=   D33 K1              ; phase
DADD   D1338 D166 D24      ; position, seek_distance, goal
DMOV   D162 D26            ; seek_speed, rate
LD     M41                 ; phase_start
AND=   D33 K2              ; phase
DSUB   D1338 D168 D24      ; position, probe_distance, goal
DMOV   D164 D26            ; creep_speed, rate
LD     M41                 ; phase_start
AND=   D33 K3              ; phase
DADD   D1338 D168 D24      ; position, probe_distance, goal
LD     M41                 ; phase_start
AND=   D33 K4              ; phase
DMOV   D162 D26            ; seek_speed, rate
LD     M41                 ; phase_start
AND=   D33 K5              ; phase
AND    M30                 ; homing
DMOV   K0 D1338            ; position
DMOV   K0 D24              ; goal

; ===== Channel 2 =====
; Phases: 0 idle, 1 seek the home switch, 2 back off, 3 approach it slowly,
; 4 move to zero, 5 travel, 6 settle. The second approach detects a false first trigger.
LD     M32                 ; homing_start
AND    M42                 ; in_use
MOV    K1 D34              ; phase
LD     M28                 ; new_move
AND    M42                 ; in_use
DMOV   D108 D28            ; target, goal
DMOV   D178 D30            ; speed, rate
MOV    K5 D34              ; phase
LD     M31                 ; halt
MOV    K0 D34              ; phase
RST    M43                 ; driving
RST    M54                 ; awaiting_pulse
; Zero is measured from the switch's trigger point, not from where the axis then stops.
LD=    D34 K3              ; phase
ANI    X10                 ; home_clear
DADD   D1375 D188 D28      ; position, clearance, goal
; End a phase.
LD=    D34 K2              ; phase
AND    X10                 ; home_clear
TMR    T10 K1              ; back_off_timer
AND    T10                 ; back_off_timer
OUT    M33                 ; backed_off
LD=    D34 K1              ; phase
OR=    D34 K3              ; phase
ANI    X10                 ; home_clear
OR     M33                 ; backed_off
LD>=   D34 K4              ; phase
AND    M44                 ; goal_reached
ORB
RST    M43                 ; driving
INC    D34                 ; phase
LD=    D34 K6              ; phase
AND    X13                 ; in_position
MOV    K0 D34              ; phase
; The channel's only pulse instruction. It stands between ending one phase and
; starting the next, so that it is off for a scan between two runs.
LD     M43                 ; driving
DDRVA  D28 D30 Y4 Y5       ; goal, rate, pulse_output, direction_output
; Start a phase, once the last run has come to rest.
LD>    D34 K0              ; phase
AND<   D34 K6              ; phase
ANI    M43                 ; driving
ANI    M54                 ; awaiting_pulse
AND    M53                 ; at_rest
OUT    M45                 ; phase_start
SET    M43                 ; driving
SET    M54                 ; awaiting_pulse
RST    M1520               ; pause
MOV    K200 D1379          ; start_rate, start_frequency
MOV    D173 D1381          ; ramp, ramp_time
MOV    D173 D1350          ; ramp, braking_time
LD     M45                 ; phase_start
AND=   D34 K1              ; phase
DADD   D1375 D184 D28      ; position, seek_distance, goal
DMOV   D180 D30            ; seek_speed, rate
LD     M45                 ; phase_start
AND=   D34 K2              ; phase
DSUB   D1375 D186 D28      ; position, probe_distance, goal
DMOV   D182 D30            ; creep_speed, rate
LD     M45                 ; phase_start
AND=   D34 K3              ; phase
DADD   D1375 D186 D28      ; position, probe_distance, goal
LD     M45                 ; phase_start
AND=   D34 K4              ; phase
DMOV   D180 D30            ; seek_speed, rate
LD     M45                 ; phase_start
AND=   D34 K5              ; phase
AND    M30                 ; homing
DMOV   K0 D1375            ; position
DMOV   K0 D28              ; goal

; ===== Finish a command =====
LD     M29                 ; clearing_alarms
OR>    D32 K0              ; phase
OR>    D33 K0              ; phase
OR>    D34 K0              ; phase
OUT    M11                 ; active
LDI    M11                 ; active
AND=   D120 K10            ; result, result.busy
MOV    K20 D120            ; result.done, result
AND    M30                 ; homing
SET    M10                 ; homed
RST    M30                 ; homing
; How long every axis has been still. The host times the dwell from this.
LDI    M11                 ; active
LDI    M34                 ; in_use
OR     X3                  ; in_position
ANB
ANI    M46                 ; pulsing
LDI    M38                 ; in_use
OR     X7                  ; in_position
ANB
ANI    M49                 ; pulsing
LDI    M42                 ; in_use
OR     X13                 ; in_position
ANB
ANI    M52                 ; pulsing
TMR    T200 K32767         ; still_timer

; ===== Lamp =====
; It stays on through a restart of the host, but not past its heartbeat timeout.
LD     M26                 ; configured
AND>=  T0 D132             ; heartbeat_timer, lamp_timeout
MOV    K0 D101             ; lamp_request
LD<>   D101 K0             ; lamp_request
OUT    M13                 ; lamp_requested
; Debounce the rain input, since turning the lamp off costs its cool-down time.
LD<>   D135 K0             ; rain_sensor_enabled
AND    X17                 ; rain_sensor
TMR    T4 K5               ; rain_timer
AND    T4                  ; rain_timer
OUT    M16                 ; raining
; A hot lamp is not turned on again. A power cut restarts the cool-down time.
LDI    Y10                 ; lamp_output
TMR    T2 K32767           ; lamp_off_timer
AND    M26                 ; configured
AND>=  T2 D134             ; lamp_off_timer, cool_down
RST    M501                ; lamp_hot
LD     Y10                 ; lamp_output
ORI    M501                ; lamp_hot
AND    M13                 ; lamp_requested
AND    M26                 ; configured
ANI    M16                 ; raining
OUT    Y10                 ; lamp_output
OUT    M14                 ; lamp_on
SET    M501                ; lamp_hot
TMR    T3 K32767           ; lamp_on_timer
AND>=  T3 D133             ; lamp_on_timer, warm_up
OUT    M15                 ; lamp_warm

; ===== Real-time clock =====
; It is valid only once trapd has set it. The mark has 32 bits, so that no other program leaves it by
; chance. A flat battery clears it too.
LD<>   D197 K0             ; set_clock
TWR    D190                ; year
DMOV   K1953653104 D998    ; clock_mark, clock_mark_register
MOV    K0 D197             ; set_clock
LD     M1000               ; running
TRD    D190                ; year
DAND=  D998 K1953653104    ; clock_mark_register, clock_mark
OUT    M18                 ; clock_valid

; ===== Status =====
LD     M1000               ; running
MOV    K4M10 D122          ; flag_relays, flags
MOV    T200 D123           ; still_timer, still_time
END
