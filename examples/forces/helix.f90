! The energy of a helix of atoms, and the forces on them, from Fortran's own column-major arrays.
!   python energy.py && helix energy.pt2

! The part of <taper/c_api.h> that this program needs.
module taper
  use, intrinsic :: iso_c_binding
  implicit none
  integer(c_int32_t), parameter :: taper_int64 = 5, taper_float64 = 12

  interface
    type(c_ptr) function taper_last_error() bind(c)
      import
    end function
    integer(c_size_t) function strlen(text) bind(c)
      import
      type(c_ptr), value :: text
    end function
    integer(c_int32_t) function taper_load(path, options, model) bind(c)
      import
      character(kind=c_char), intent(in) :: path(*)
      type(c_ptr), value :: options
      type(c_ptr), intent(out) :: model
    end function
    integer(c_int32_t) function taper_tensor_wrap(memory, dtype, rank, sizes, strides, tensor) bind(c)
      import
      type(c_ptr), value :: memory
      integer(c_int32_t), value :: dtype, rank
      integer(c_int64_t), intent(in) :: sizes(*), strides(*)
      type(c_ptr), intent(out) :: tensor
    end function
    integer(c_int32_t) function taper_tensor_set_requires_grad(tensor, requires_grad) bind(c)
      import
      type(c_ptr), value :: tensor
      integer(c_int32_t), value :: requires_grad
    end function
    integer(c_int32_t) function taper_tensor_copy(destination, source) bind(c)
      import
      type(c_ptr), value :: destination, source
    end function
    integer(c_int32_t) function taper_program_run(model, inputs, input_count, outputs, output_count) bind(c)
      import
      type(c_ptr), value :: model
      type(c_ptr), intent(in) :: inputs(*)
      type(c_ptr), intent(out) :: outputs(*)
      integer(c_size_t), value :: input_count, output_count
    end function
    integer(c_int32_t) function taper_grad(outputs, seeds, output_count, inputs, grads, input_count, flags) bind(c)
      import
      type(c_ptr), intent(in) :: outputs(*), inputs(*)
      type(c_ptr), value :: seeds
      type(c_ptr), intent(out) :: grads(*)
      integer(c_size_t), value :: output_count, input_count
      integer(c_int32_t), value :: flags
    end function
    subroutine taper_tensor_free(tensor) bind(c)
      import
      type(c_ptr), value :: tensor
    end subroutine
    subroutine taper_program_free(model) bind(c)
      import
      type(c_ptr), value :: model
    end subroutine
  end interface

contains

  subroutine check(status)
    use, intrinsic :: iso_fortran_env, only: error_unit
    integer(c_int32_t), intent(in) :: status
    character(kind=c_char), pointer :: message(:)
    if (status == 0) return
    call c_f_pointer(taper_last_error(), message, [strlen(taper_last_error())])
    write (error_unit, '(*(a))') message
    stop 1, quiet=.true.
  end subroutine

  ! Element (i, j) of the array is element [i - 1, j - 1] of the tensor. Nothing is copied.
  type(c_ptr) function wrap(memory, dtype, sizes) result(tensor)
    type(c_ptr), value :: memory
    integer(c_int32_t), intent(in) :: dtype
    integer(c_int64_t), intent(in) :: sizes(:)
    integer :: d
    call check(taper_tensor_wrap(memory, dtype, size(sizes), sizes, [(product(sizes(:d - 1)), d=1, size(sizes))], tensor))
  end function
end module

program helix
  use taper
  implicit none
  integer, parameter :: atoms = 10
  real(c_double), parameter :: cutoff = 2
  real(c_double), target :: positions(atoms, 3), slopes(atoms, 3), energy
  integer(c_int64_t), target :: species(atoms), edges(2, atoms**2)
  integer(c_int64_t) :: i, j, pairs
  character(4096) :: path
  type(c_ptr) :: model, inputs(3), results(2), mine(2)

  pairs = 0
  do i = 1, atoms
    positions(i, :) = [cos(real(i, c_double)), sin(real(i, c_double)), 0.25_c_double * i]
    species(i) = mod(i, 4_c_int64_t)
    do j = 1, i - 1
      if (norm2(positions(i, :) - positions(j, :)) >= cutoff) cycle
      edges(:, pairs + 1:pairs + 2) = reshape([i, j, j, i] - 1, [2, 2])  ! The model counts from 0.
      pairs = pairs + 2
    end do
  end do

  call get_command_argument(1, path)
  call check(taper_load(trim(path)//c_null_char, c_null_ptr, model))
  inputs(1) = wrap(c_loc(positions), taper_float64, shape(positions, c_int64_t))
  inputs(2) = wrap(c_loc(species), taper_int64, shape(species, c_int64_t))
  inputs(3) = wrap(c_loc(edges), taper_int64, [2_c_int64_t, pairs])
  mine(1) = wrap(c_loc(energy), taper_float64, shape(energy, c_int64_t))
  mine(2) = wrap(c_loc(slopes), taper_float64, shape(slopes, c_int64_t))

  call check(taper_tensor_set_requires_grad(inputs(1), 1))
  call check(taper_program_run(model, inputs, 3_c_size_t, results(1:1), 1_c_size_t))
  call check(taper_grad(results(1:1), c_null_ptr, 1_c_size_t, inputs, results(2:2), 1_c_size_t, 0))
  do i = 1, 2
    call check(taper_tensor_copy(mine(i), results(i)))
    call taper_tensor_free(results(i))
    call taper_tensor_free(mine(i))
  end do
  do i = 1, 3
    call taper_tensor_free(inputs(i))
  end do
  call taper_program_free(model)

  print '(a, es24.15)', 'Energy:', energy
  print '(a, 3es24.15)', ('Force:', -slopes(i, :), i=1, atoms)
end program
