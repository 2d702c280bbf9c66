; trapd rig program, for a Delta DVP-EH3.
;
; NOT YET RUN ON A PHYSICAL PLC. Read docs/install/first-power-up.md before loading it.
; docs/reference/plc.md has the wiring table and the register map.
; Text after a semicolon is a comment, and need not be entered.
#
# This file is the source: operands are symbols, and lines between @each and @end are repeated for each
# pulse channel. Those between @serial and @end are omitted for Modbus TCP. `trapd rig program` substitutes
# a station's devices, and omits lines that start with #.
#
# Some PLCs update a timer at END, so its contact outlasts its rung by a scan. Test a timer only in series
# with its own rung.

; ===== Start =====
; Clear every command and parameter, but not the latched relays.
LD     first_scan
ZRST   first_host_register last_host_register
ZRST   first_work_register last_work_register
ZRST   first_relay last_relay
; Replace what an earlier program may have left.
MOV    K0 direction_lead_time_0
MOV    K0 direction_lead_time_1
MOV    unit_id unit_id_register
@serial
; Both ports take the format of [plc].
MOV    port_format com1.format
SET    com1.keep_format
{rtu_mnemonic}    com1.rtu_mode
MOV    port_format com2.format
SET    com2.keep_format
{rtu_mnemonic}    com2.rtu_mode
@end

; ===== Heartbeat =====
; The timer restarts each time the host writes a new value.
LD=    heartbeat heartbeat_echo
TMR    heartbeat_timer K32767
LD<>   geometry_id K0
OUT    configured
LD<>   heartbeat heartbeat_echo
OR<    heartbeat_timer motion_timeout
AND    configured
OUT    host_alive
LD     running
MOV    heartbeat heartbeat_echo
MOV    program_signature signature
MOV    K0 interlock
OUT    current_program

; ===== Emergency stop =====
; The stop itself is hard-wired. This latches it, through power cuts too.
; The reset acts on the button's falling edge, so a stuck button resets nothing.
LDF    reset_button
RST    emergency_latch
LDI    emergency_clear
SET    emergency_latch

; ===== Accept a command =====
; Only a new sequence number starts a command, so a repeated write is harmless.
LD<>   sequence accepted_sequence
OUT    new_command
MOV    sequence accepted_sequence
MOV    result.busy result
LD     new_command
AND=   action action.move
OUT    new_move
LD     new_command
AND=   action action.home
RST    homed
SET    clearing_alarms

; ===== Interlocks =====
; A later rung overrides an earlier one.
@each
; Channel {channel}: a target beyond its travel.
LD<>   enabled K0
OUT    in_use
DLD<   target min_position
DOR>   target max_position
AND    in_use
AND    new_move
MOV    result.out_of_range interlock
@end
; A move before homing, a command during another, or a heartbeat timeout.
LD     new_move
ANI    homed
MOV    result.not_homed interlock
LD     new_command
AND    active
MOV    result.interrupted interlock
LDI    host_alive
MOV    result.no_heartbeat interlock
; No parameters, or a changed geometry.
LDI    configured
OR<>   geometry_id geometry_id_echo
MOV    geometry_id geometry_id_echo
MOV    result.no_settings interlock
@each
; Channel {channel}: only the position shows pulses and the end of a run. Delta's done flags can stay
; set, and its busy flags differ between models.
DLD<>  position reported_position
OUT    pulsing
DMOV   position reported_position
RST    awaiting_pulse
; The position has not changed for 30 ms, or for 0.2 s although it should.
LDI    pulsing
ANI    phase_start
TMR    rest_timer K20
AND>=  rest_timer K3
OUT    at_rest
LD     driving
OR     awaiting_pulse
AND    at_rest
AND    rest_timer
MOV    result.pulse_output interlock
; Homing ran its full distance and the switch did not change.
DLD=   reported_position goal
AND    driving
OUT    goal_reached
RST    awaiting_pulse
AND<   phase K4
MOV    result.homing_failed interlock
; The motor is not in position 2 s after its last pulse.
LD     in_use
ANI    pulsing
ANI    in_position
ANI    clearing_alarms
TMR    stall_timer K20
AND    stall_timer
MOV    result.stalled interlock
; The drive has an alarm.
LD     in_use
ANI    servo_ready
ANI    clearing_alarms
MOV    result.servo_alarm interlock
; A limit switch. Once homed, the home switch is the near limit.
LD     homed
ANI    home_clear
ORI    far_clear
AND    in_use
MOV    result.limit_switch interlock
@end
; Operator safety has the highest priority.
LDI    motion_allowed
OUT    in_maintenance
MOV    result.maintenance interlock
LD     emergency_latch
MOV    result.emergency_stop interlock

; ===== Halt =====
; A halted command never resumes, and a rig halted in motion must be homed again.
LD<>   interlock K0
OUT    halt
RST    clearing_alarms
RST    homing
AND=   result result.busy
MOV    interlock result
LD     halt
AND    active
OR>=   interlock result.no_settings
RST    homed

; ===== Homing starts by clearing the drives' alarms =====
LD     clearing_alarms
OUT    alarm_reset
TMR    alarm_reset_timer K2
AND    alarm_reset_timer
OUT    homing_start
RST    clearing_alarms
SET    homing
@each

; ===== Channel {channel} =====
; Phases: 0 idle, 1 seek the home switch, 2 back off, 3 approach it slowly,
; 4 move to zero, 5 travel, 6 settle. The second approach detects a false first trigger.
LD     homing_start
AND    in_use
MOV    K1 phase
LD     new_move
AND    in_use
DMOV   target goal
DMOV   speed rate
MOV    K5 phase
LD     halt
MOV    K0 phase
RST    driving
RST    awaiting_pulse
; Zero is measured from the switch's trigger point, not from where the axis then stops.
LD=    phase K3
ANI    home_clear
DADD   position clearance goal
; End a phase.
LD=    phase K2
AND    home_clear
TMR    back_off_timer K1
AND    back_off_timer
OUT    backed_off
LD=    phase K1
OR=    phase K3
ANI    home_clear
OR     backed_off
LD>=   phase K4
AND    goal_reached
ORB
RST    driving
INC    phase
LD=    phase K6
AND    in_position
MOV    K0 phase
; The channel's only pulse instruction. It stands between ending one phase and
; starting the next, so that it is off for a scan between two runs.
LD     driving
DDRVA  goal rate pulse_output direction_output
; Start a phase, once the last run has come to rest.
LD>    phase K0
AND<   phase K6
ANI    driving
ANI    awaiting_pulse
AND    at_rest
OUT    phase_start
SET    driving
SET    awaiting_pulse
RST    pause
MOV    start_rate start_frequency
MOV    ramp ramp_time
MOV    ramp braking_time
LD     phase_start
AND=   phase K1
DADD   position seek_distance goal
DMOV   seek_speed rate
LD     phase_start
AND=   phase K2
DSUB   position probe_distance goal
DMOV   creep_speed rate
LD     phase_start
AND=   phase K3
DADD   position probe_distance goal
LD     phase_start
AND=   phase K4
DMOV   seek_speed rate
LD     phase_start
AND=   phase K5
AND    homing
DMOV   K0 position
DMOV   K0 goal
@end

; ===== Finish a command =====
LD     clearing_alarms
@each
OR>    phase K0
@end
OUT    active
LDI    active
AND=   result result.busy
MOV    result.done result
AND    homing
SET    homed
RST    homing
; How long every axis has been still. The host times the dwell from this.
LDI    active
@each
LDI    in_use
OR     in_position
ANB
ANI    pulsing
@end
TMR    still_timer K32767

; ===== Lamp =====
; It stays on through a restart of the host, but not past its heartbeat timeout.
LD     configured
AND>=  heartbeat_timer lamp_timeout
MOV    K0 lamp_request
LD<>   lamp_request K0
OUT    lamp_requested
; Debounce the rain input, since turning the lamp off costs its cool-down time.
LD<>   rain_sensor_enabled K0
AND    rain_sensor
TMR    rain_timer K5
AND    rain_timer
OUT    raining
; A hot lamp is not turned on again. A power cut restarts the cool-down time.
LDI    lamp_output
TMR    lamp_off_timer K32767
AND    configured
AND>=  lamp_off_timer cool_down
RST    lamp_hot
LD     lamp_output
ORI    lamp_hot
AND    lamp_requested
AND    configured
ANI    raining
OUT    lamp_output
OUT    lamp_on
SET    lamp_hot
TMR    lamp_on_timer K32767
AND>=  lamp_on_timer warm_up
OUT    lamp_warm

; ===== Real-time clock =====
; It is valid only once trapd has set it. The mark has 32 bits, so that no other program leaves it by
; chance. A flat battery clears it too.
LD<>   set_clock K0
TWR    year
DMOV   clock_mark clock_mark_register
MOV    K0 set_clock
LD     running
TRD    year
DAND=  clock_mark_register clock_mark
OUT    clock_valid

; ===== Status =====
LD     running
MOV    flag_relays flags
MOV    still_timer still_time
END
