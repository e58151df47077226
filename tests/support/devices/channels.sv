// The ends of the harness's queues, as valid/ready channels.
import "DPI-C" function bit pop_record(input int number, output bit [607:0] data);
import "DPI-C" function void push_record(input int number, input bit [607:0] data);
import "DPI-C" function bit has_credit(input int number);
import "DPI-C" function void report_handshake_violation();

module source #(int QUEUE, int WIDTH) (
    input clk, output bit valid, input ready, output bit [WIDTH-1:0] data
);
    always @(posedge clk) if (!valid || ready) begin
        bit [607:0] record;
        bit has_record;
        has_record = pop_record(QUEUE, record);
        valid <= has_record;
        // Between beats the data is arbitrary.
        data <= has_record ? record[WIDTH-1:0] : ~data;
    end
endmodule

module sink #(int QUEUE, int WIDTH) (
    input clk, input valid, output bit ready, input [WIDTH-1:0] data
);
    bit stalled;
    bit [WIDTH-1:0] previous_data;
    always @(posedge clk) begin
        if (stalled && (!valid || data != previous_data)) report_handshake_violation();
        stalled <= valid && !ready;
        previous_data <= data;
        if (valid && ready) push_record(QUEUE, 608'(data));
        ready <= has_credit(QUEUE);
    end
endmodule

// The far end of a serial line. Its bits last 1 / STEP cycles, which need not be a whole number.
module serial_port #(real STEP) (input clk, input from_device, output bit to_device);
    real tx_phase = 10, rx_phase = -1;
    bit [9:0] tx_frame;
    bit [7:0] rx_byte;
    always @(posedge clk) begin
        bit [607:0] record;
        if (tx_phase < 10) tx_phase += STEP;
        if (tx_phase >= 10) if (pop_record(0, record)) begin
            tx_frame = {1'b1, record[7:0], 1'b0};
            tx_phase -= 10;
        end
        to_device <= tx_phase >= 10 || tx_frame[$rtoi(tx_phase)];

        if (rx_phase >= 0) rx_phase += STEP;
        else if (!from_device) rx_phase = 0;
        if (rx_phase > 1 && rx_phase < 9 && rx_phase - $rtoi(rx_phase) < 0.5) rx_byte[$rtoi(rx_phase)-1] = from_device;
        if (rx_phase >= 9.5) begin
            if (!from_device) report_handshake_violation();
            push_record(1, 608'(rx_byte));
            rx_phase = -1;
        end
    end
endmodule
