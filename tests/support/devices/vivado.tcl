#!/usr/bin/env tclsh
# A substitute for `vivado -mode batch -source FILE`. Writes each of Vivado's commands to $RECORD, with
# tabs between its words. $SETUP_SLACK and $HOLD_SLACK are the routed design's.
if {$argv eq "-version"} {
    puts "vivado v2025.1 (64-bit)"
    exit
}

proc define_commands {names {body {}}} {
    foreach name $names {
        proc $name args "record_command $name {*}\$args\n$body"
    }
}

proc record_command args {
    set file [open $::env(RECORD) a]
    puts $file [join [lmap word $args {regsub -all {\s+} [string trim $word] " "}] "\t"]
    close $file
}

proc write_file {path text} {
    set file [open $path w]
    puts $file $text
    close $file
}

proc get_slack check {
    expr {[info exists ::env($check)] ? $::env($check) : 0.25}
}

define_commands {
    create_project set_msg_config create_ip set_property reset_property synth_ip
    update_compile_order synth_design opt_design place_design phys_opt_design route_design
    create_clock set_false_path set_max_delay set_param close_project close_design add_files
    link_design report_timing encrypt create_pblock resize_pblock add_cells_to_pblock
    set_operating_conditions read_ip write_cfgmem create_bd_design apply_bd_automation
    connect_bd_intf_net connect_bd_net create_bd_port assign_bd_address validate_bd_design
    save_bd_design open_hw_manager connect_hw_server open_hw_target current_hw_device
    create_hw_cfgmem create_hw_bitstream program_hw_devices refresh_hw_device program_hw_cfgmem
    boot_hw_device
}
define_commands {
    get_ipdefs create_bd_cell create_bd_intf_port get_bd_cells get_bd_pins get_bd_intf_pins
    get_bd_ports get_bd_addr_spaces get_bd_addr_segs get_board_parts get_cfgmem_parts get_hw_devices
} {lindex $args end}
define_commands get_hw_targets {expr {[info exists ::env(JTAG_CABLES)] ? $::env(JTAG_CABLES) : "cable0"}}
define_commands generate_target {
    if {[regexp {^(\w+)_system\.bd$} [lindex $args end] _ prefix]} {
        set directory out/project/$prefix.gen/sources_1/bd/${prefix}_system/hw_handoff
        file mkdir $directory
        write_file $directory/${prefix}_system.hwh generated
    }
}
define_commands {get_ips get_pins get_ports get_cells get_files get_clocks get_pblocks} {lindex $args end}
define_commands {current_design current_project current_fileset} {return design}
define_commands {write_checkpoint write_bitstream write_debug_probes report_timing_summary} {
    write_file [lindex $args end] generated
}
# These take a list of files.
define_commands {read_verilog read_vhdl read_mem read_xdc} {
    foreach path [lindex $args end] {
        if {![file isfile $path] && ![string match */hdk/common/* $path]} {
            error "ERROR: File '$path' does not exist"
        }
        if {[string match *.xdc $path] && ![string match *_aws.xdc $path] && ![string match */hdk/common/* $path]} {
            source $path
        }
    }
}
define_commands open_checkpoint {close [open [lindex $args end]]}
define_commands get_timing_paths {
    set slack [get_slack [expr {"-hold" in $args ? "HOLD_SLACK" : "SETUP_SLACK"}]]
    if {"-slack_lesser_than" ni $args || $slack < 0} {return $slack}
}
define_commands get_property {expr {[lindex $args 0] eq "PERIOD" ? 4.0 : [lindex $args 1]}}
define_commands report_utilization {
    write_file [lindex $args end] {
|          Site Type         |  Used | Fixed | Prohibited | Available | Util% |
| CLB LUTs                   | 61234 |     0 |          0 |   1182240 |  5.18 |
|   LUT as Logic             | 55000 |     0 |          0 |   1182240 |  4.65 |
| CLB Registers              | 70001 |     0 |          0 |   2364480 |  2.96 |
| Block RAM Tile    | 80.5 |     0 |          0 |      2160 |  3.73 |
| URAM              |    0 |     0 |          0 |       960 |  0.00 |
| DSPs           |    3 |     0 |          0 |      6840 |  0.04 |}
}

set script [lindex $argv [lsearch $argv -source]+1]
set argv [lrange $argv [lsearch $argv -tclargs]+1 end]
if {[catch {source $script} message]} {
    puts $message
    exit 1
}
