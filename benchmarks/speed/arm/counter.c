// A plugin for qemu-user that counts a program's instructions. Each time that the program calls
// getppid, it prints the count since the last time. Debian ships no header for this interface.
#include <stdint.h>
#include <stdio.h>

typedef struct Block Block;
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t, void (*)(uint64_t, Block*));
void qemu_plugin_register_vcpu_tb_exec_cb(Block*, void (*)(unsigned, void*), int, void*);
void qemu_plugin_register_vcpu_syscall_ret_cb(uint64_t,
                                              void (*)(uint64_t, unsigned, int64_t, int64_t));
size_t qemu_plugin_tb_n_insns(const Block*);

int qemu_plugin_version = 1;
static uint64_t count;

static void OnRun(unsigned thread, void* instructions) {
  if (thread == 0) count += (uintptr_t)instructions;
}

static void OnTranslate(uint64_t id, Block* block) {
  qemu_plugin_register_vcpu_tb_exec_cb(block, OnRun, 0, (void*)qemu_plugin_tb_n_insns(block));
}

static void OnSystemCall(uint64_t id, unsigned thread, int64_t number, int64_t result) {
  enum { kGetppid = 173 };
  if (number != kGetppid) return;
  printf("%llu\n", (unsigned long long)count);
  fflush(stdout);
  count = 0;
}

int qemu_plugin_install(uint64_t id, const void* info, int argc, char** argv) {
  qemu_plugin_register_vcpu_tb_trans_cb(id, OnTranslate);
  qemu_plugin_register_vcpu_syscall_ret_cb(id, OnSystemCall);
  return 0;
}
