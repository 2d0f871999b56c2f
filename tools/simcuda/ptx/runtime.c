// Steps a kernel's warps through its instructions.
//
// Programs run one after another. Within one, each warp runs alone as far as the next barrier, and the order of the
// warps changes from program to program and from launch to launch. So a missing barrier changes the result.
#include "runtime.h"

#include <limits.h>
#include <string.h>

enum { MOST_WARPS = 32, MOST_OPERANDS = 24, FINISHED = INT_MAX };

// The first rows, as in SPECIAL_REGISTERS of kernel.py.
enum { THREAD, LANE, WARP, THREADS, PROGRAM, GRID = PROGRAM + 3, SPECIAL_ROWS = GRID + 3 };

// As `Flow` in instructions.py. From WHOLE_WARP on, an instruction waits for all the lanes of its warp.
typedef enum { NEXT, BRANCH, RETURN, WHOLE_WARP, BARRIER } Flow;

typedef struct {
  Operation* operation;
  int flow, line, target;
  int guard, guard_is_negated;  // The row of the predicate, or -1.
  int operands[MOST_OPERANDS];
} Instruction;

typedef struct {
  Row* rows;
  int next[LANES];  // Each lane's next instruction.
  u64 executed;
} Warp;

static void fill(u64* row, u64 value) {
  for (int lane = 0; lane < LANES; lane++) row[lane] = value;
}

static void send(Warp* warp, u32 lanes, int next) {
  for (int lane = 0; lane < LANES; lane++) {
    if (lanes >> lane & 1) warp->next[lane] = next;
  }
}

static u32 lanes_at(const Warp* warp, int at) {
  u32 lanes = 0;
  for (int lane = 0; lane < LANES; lane++) lanes |= (u32)(warp->next[lane] == at) << lane;
  return lanes;
}

static u32 passing_guard(const Warp* warp, const Instruction* instruction) {
  if (instruction->guard < 0) return ALL_LANES;
  u32 lanes = 0;
  for (int lane = 0; lane < LANES; lane++) lanes |= (u32)(warp->rows[instruction->guard][lane] != 0) << lane;
  return instruction->guard_is_negated ? ~lanes : lanes;
}

// Where the warp goes on. After lanes have parted at a branch, the earliest go first, so that they catch up.
static int choose_next(Launch* launch, const Instruction* code, const Warp* warp) {
  int earliest = FINISHED, waiting = FINISHED;
  for (int lane = 0; lane < LANES; lane++) {
    int at = warp->next[lane];
    if (at == FINISHED) continue;
    if (code[at].flow >= WHOLE_WARP) {
      waiting = at;
    } else if (at < earliest) {
      earliest = at;
    }
  }
  if (earliest != FINISHED || waiting == FINISHED) return earliest;
  if ((lanes_at(warp, waiting) | lanes_at(warp, FINISHED)) != ALL_LANES) {
    launch->fault = DIVERGED;
    launch->fault_line = code[waiting].line;
  }
  return waiting;
}

// Returns the barrier that the warp reached, or FINISHED.
static int run_to_barrier(Launch* launch, const Instruction* code, Warp* warp) {
  for (;;) {
    int at = choose_next(launch, code, warp);
    if (at == FINISHED || launch->fault) return FINISHED;
    const u32 lanes = lanes_at(warp, at);
    const Instruction* instruction;
    u32 active;
    do {  // A whole warp runs straight on. A part of one takes one step, and may then meet the rest.
      instruction = &code[at++];
      active = lanes & passing_guard(warp, instruction);
      warp->executed++;
      if (active) instruction->operation(launch, warp->rows, instruction->operands, active);
      if (launch->fault) {
        launch->fault_line = instruction->line;
        return FINISHED;
      }
    } while (lanes == ALL_LANES && (instruction->flow == NEXT || instruction->flow == WHOLE_WARP));
    send(warp, lanes, at);
    if (instruction->flow == BRANCH) send(warp, active, instruction->target);
    if (instruction->flow == RETURN) send(warp, active, FINISHED);
    if (instruction->flow == BARRIER && active) return at - 1;
  }
}

static void run_program(Launch* launch, const Instruction* code, Warp* warps, u64 program) {
  const u32 *grid = launch->grid, count = launch->warps;
  const u64 place[3] = {program % grid[0], program / grid[0] % grid[1], program / grid[0] / grid[1]};
  memset(launch->shared, 0xFF, launch->shared_bytes);
  for (Warp* warp = warps; warp < warps + count; warp++) {
    for (int axis = 0; axis < 3; axis++) fill(warp->rows[PROGRAM + axis], place[axis]);
    send(warp, ALL_LANES, 0);
    warp->executed = 0;
  }

  const int reversed = (launch->reversed + program) % 2;
  for (int barrier = 0; barrier != FINISHED && !launch->fault;) {
    for (u32 turn = 0; turn < count && !launch->fault; turn++) {
      int reached = run_to_barrier(launch, code, &warps[reversed ? count - 1 - turn : turn]);
      if (turn > 0 && reached != barrier && !launch->fault) {
        launch->fault = DIVERGED;
        launch->fault_line = code[reached < barrier ? reached : barrier].line;
      }
      barrier = reached;
    }
  }

  for (Warp* warp = warps; warp < warps + count; warp++) {
    launch->instructions += warp->executed;
    if (warp->executed > launch->longest_program) launch->longest_program = warp->executed;
  }
}

// `rows` has room for `row_count` rows for each warp: the special registers, the constants, then the registers.
void run(Launch* launch, const Instruction* code, const u64* constants, int constant_count, Row* rows, int row_count) {
  Warp warps[MOST_WARPS];
  for (u32 index = 0; index < launch->warps; index++) {
    Row* own = warps[index].rows = rows + (u64)index * row_count;
    for (int lane = 0; lane < LANES; lane++) {
      own[THREAD][lane] = index * LANES + lane;
      own[LANE][lane] = lane;
    }
    fill(own[WARP], index);
    fill(own[THREADS], launch->warps * LANES);
    for (int axis = 0; axis < 3; axis++) fill(own[GRID + axis], launch->grid[axis]);
    for (int constant = 0; constant < constant_count; constant++) {
      fill(own[SPECIAL_ROWS + constant], constants[constant]);
    }
  }

  const u64 programs = (u64)launch->grid[0] * launch->grid[1] * launch->grid[2];
  for (u64 turn = 0; turn < programs && !launch->fault; turn++) {
    const u64 program = launch->reversed ? programs - 1 - turn : turn;
    launch->fault_program = program;
    run_program(launch, code, warps, program);
  }
}
